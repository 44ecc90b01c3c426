"""A loop that prints its phase and its step. The run's name says what it does in step 2."""

import signal

from scaffold.launch import launch


def train(run):
    def note():
        print("phase", run._loop.phase.name, run.step)

    task, _ = run.start()
    for step, batch in run.steps():
        note()
        if step == 2 and run.config.name == "break_before":
            break
        if step == 2 and run.config.name == "signal_before":
            signal.raise_signal(signal.SIGTERM)
        task.step(batch)
        note()
        if step == 2 and run.config.name == "break_after":
            break
    note()


launch(train)
