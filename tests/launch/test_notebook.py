"""`launch(train, overrides)`, in a real Jupyter kernel."""

import pytest

from tests.harness import SCRIPTS, assert_same_run, status, until

pytestmark = pytest.mark.slow


@pytest.fixture
def kernel(lab):
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(cwd=str(lab.path))

    def execute(code, on_output=lambda text: None):
        """What the cell prints, and the name and the message of its error."""
        printed = []

        def note(message):
            printed.append(message["content"].get("text", ""))
            on_output("".join(printed))

        reply = client.execute_interactive(code, timeout=120, output_hook=note)["content"]
        return "".join(printed), f"{reply['ename']}: {reply['evalue']}" if "ename" in reply else None

    execute.interrupt = manager.interrupt_kernel
    assert execute((SCRIPTS / "first_cell.py").read_text())[1] is None
    yield execute
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_notebook_trains_is_interrupted_and_goes_on(lab, reference, kernel):
    def interrupt_once_it_dawdles(printed):
        if "Starting in" in printed and not (lab.path / "sent").exists():
            until((lab.path / "dawdling").exists)
            (lab.path / "sent").touch()
            kernel.interrupt()

    cell = "os.environ['TRIP'] = 'dawdle@7'; launch(train, [*overrides, 'name=a'])"
    assert kernel(cell, interrupt_once_it_dawdles)[1] == "KeyboardInterrupt: "
    assert (status(lab["a"])["status"], status(lab["a"])["step"]) == ("interrupted", 7)

    printed, error = kernel("del os.environ['TRIP']; result = launch(train, [*overrides, 'name=a'])")
    assert error is None and "100%|" in printed
    assert_same_run(lab["a"], reference())
    expected = f"{lab['a']} 20 {status(reference())['best']['val/loss']} 2 False\n"
    shown = "result.folder, result.step, result.best['val/loss'], torch.get_num_threads()"
    assert kernel(f"print({shown}, torch.are_deterministic_algorithms_enabled())")[0] == expected

    assert kernel("launch(train, [*overrides, 'sed=1'])")[1] == "Mistake: Unknown key sed. Did you mean seed?"
    assert kernel("launch(train, [*overrides, 'name=b', 'distributed.nproc=2', 'threads=2'])")[1] is None
    assert kernel("print(launch(train, ['-m', *overrides, 'seed=0,1']).status)")[0].endswith("finished\n")
