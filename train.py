"""The training loop. There are no callbacks: to do more during training, add a line to the loop.

python train.py                                  # the default experiment; conf/config.yaml has its settings
python train.py name=first optimizer.lr=1e-3     # if it is killed, repeat the command to resume
python train.py -m name=lr optimizer.lr=1e-3,3e-3 seed=0,1,2
torchrun --nproc-per-node=2 train.py
"""

from scaffold.launch import Run, launch
from scaffold.training import evaluate


def train(run: Run) -> None:
    task, data = run.start()  # built from run.config, and restored if the folder has a checkpoint

    def validate() -> None:
        run.report("val", evaluate(task, data.val, stop=run.stopping))

    if run.owes_evaluation:
        validate()

    for step, batch in run.steps():
        run.track(task.step(batch))
        if step.due(run.every.log):
            run.log()
        if step.due(run.every.eval):
            validate()
        if step.due(run.every.save):
            run.save()

    if data.test and run.load_best():
        run.report("test", evaluate(task, data.test, stop=run.stopping))


if __name__ == "__main__":
    launch(train)
