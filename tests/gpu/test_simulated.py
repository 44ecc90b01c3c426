"""The other tests in this folder, and the GPU benchmark, on the simulated device of tests/pretend_gpu."""

import re

import pytest

from tests import pretend_gpu
from tests.harness import ROOT, Process

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def library(made_once):
    if reason := pretend_gpu.why_unavailable():
        pytest.skip(reason)
    [built] = made_once("pretend_gpu", pretend_gpu.build).glob("*.so")
    return built


@pytest.mark.parametrize(("kind", "count"), [("cuda", 2), ("mps", 1)])
def test_make_test_gpu_passes_and_leaves_out_only_what_is_for_another_gpu(library, kind, count):
    env = pretend_gpu.environment(library, kind, count)
    done = Process("-m", "benchmarks.gpu", "--tiny", "--processes=1", cwd=ROOT, env=env, cold=True)
    output = done.wait(timeout=1800).output
    reasons = set(re.findall(r"\| not run +\|.*\| (.*?) *\|", output)) - {"needs Debian's dataset-fashion-mnist"}
    if kind == "cuda":
        assert reasons == {"needs 1 GPU(s) of kind mps"}
        assert re.search(r"\| exact +\| +\d", output)
    else:
        assert reasons <= {"needs 1 GPU(s) of kind cuda", "needs 2 GPU(s) of kind cuda", "needs CUDA"}
    assert output.count("| ok ") > 10
