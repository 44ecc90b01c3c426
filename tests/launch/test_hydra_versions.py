"""The other tests run on the pinned Hydra 1.3. This runs the ten that depend most on its internals on Hydra 1.4."""

import os
import subprocess
import sys

import pytest

from tests.harness import ROOT

IDIOMS = "tests/launch/test_hydra_idioms.py"
SWEEPS = "tests/launch/test_sweep.py"
# None uses a plugin, because the pinned plugins are those for Hydra 1.3.
CASES = (
    f"{IDIOMS}::test_runtime_values_and_own_resolvers_mean_the_same_in_every_command[True]",
    f"{IDIOMS}::test_a_sweep_with_job_numbers_and_an_interpolated_name_can_be_repeated",
    f"{IDIOMS}::test_hydras_errors_become_short_ones",
    f"{IDIOMS}::test_a_config_past_a_limit_raises",
    f"{IDIOMS}::test_groups_of_ones_own_in_any_package_leave_a_repeat_the_same_run",
    f"{IDIOMS}::test_a_folder_named_by_now_is_one_folder_and_must_use_a_typed_name",
    f"{IDIOMS}::test_a_target_gets_its_parts_as_recursive_and_convert_say",
    f"{IDIOMS}::test_logging_that_is_already_set_up_shows_each_line_once",
    f"{SWEEPS}::test_widening_the_grid_runs_only_the_new_points",
    f"{SWEEPS}::test_groups_and_rank_counts_can_be_swept",
)


@pytest.mark.slow
def test_configs_sweeps_and_commands_work_on_hydra_1_4(tmp_path):
    install = "pip", "install", "--quiet", "--target", tmp_path / "site", "hydra-core>=1.4.0rc1,<1.5"
    subprocess.run([sys.executable, "-m", *install], check=True)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    version = subprocess.check_output([sys.executable, "-c", "import hydra; print(hydra.__version__)"], env=env)
    assert version.startswith(b"1.4")
    command = sys.executable, "-m", "pytest", *CASES, "-q", "--basetemp", tmp_path / "runs"
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr
