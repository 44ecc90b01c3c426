"""The other tests rest on these two properties of the harness."""

import pytest

from tests.harness import Process, assert_same_run


def test_a_warm_process_starts_with_the_package_imported(lab):
    """The fork server ignores an ImportError in preload.py, and each launch would then take seconds longer."""
    (lab.path / "modules.py").write_text("import sys\nprint(*sys.modules)")
    assert "tests.preload_for_pytest" in Process("modules.py", cwd=lab.path).wait().output.split()


@pytest.mark.slow
def test_runs_that_differ_only_within_a_saved_object_are_not_the_same_run(lab):
    for name in "ab":
        lab.train(f"name={name}", "task._target_=parts.Noting", "steps=1", NOTE=name)
    with pytest.raises(AssertionError, match=r"checkpoints differ at .*objects"):
        assert_same_run(lab["a"], lab["b"])
