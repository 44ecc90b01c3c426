"""`make test-gpu`: the tests marked gpu and then the GPU benchmark, each with a time limit, and a table of both."""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

from tabulate import tabulate

TEST_SECONDS, BENCHMARK_SECONDS = 220, 220


def run(seconds, *arguments):
    """The exit status, or None if the time ran out."""
    with subprocess.Popen([sys.executable, *arguments]) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then still writes its results.
            return None


def row(case):
    for kind, word in (("failure", "FAILED"), ("error", "FAILED"), ("skipped", "not run")):
        if (found := case.find(kind)) is not None:
            return case.get("name"), word, float(case.get("time")), found.get("message", "").split("\n")[0][:70]
    return case.get("name"), "ok", float(case.get("time")), ""


def main():
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        tests = run(TEST_SECONDS, "-m", "pytest", "-q", "-n", "4", f"--junitxml={results}", "tests/test_gpu.py")
        rows = sorted(row(case) for case in ElementTree.parse(results).iter("testcase") if case.get("name"))
    if tests is None:
        rows.append(("the other tests", "not run", TEST_SECONDS, "out of time"))
    any_ran = any(result == "ok" for _, result, _, _ in rows)
    began = time.monotonic()
    benchmark = run(BENCHMARK_SECONDS, "-m", "benchmarks.speed", "--rounds=1", "gpu") if any_ran else None
    result = {0: "ok", None: "not run"}.get(benchmark, "FAILED")
    reason = {0: "its table is above", None: "out of time" if any_ran else "no test passed"}.get(benchmark, "")
    rows.append(("the benchmark", result, time.monotonic() - began, reason))
    print(tabulate(rows, ["on the GPU", "result", "seconds", ""], "github", floatfmt=".0f"))
    return 0 if tests == benchmark == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
