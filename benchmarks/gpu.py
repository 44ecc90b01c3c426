"""`make test-gpu`: the tests marked gpu and then the GPU benchmark, each with a time limit, and a table of both."""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch
from tabulate import tabulate

SECONDS = 1200  # for each of the two. The benchmark compiles a model of GPT-2's size four times.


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


def tests(processes):
    """A row for each test, and whether none has failed and any has run."""
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        options = "-q", "-m", "gpu", f"-n={processes if processes > 1 else 0}", f"--basetemp={scratch}/runs"
        code = run(SECONDS, "-m", "pytest", *options, f"--junitxml={results}", "tests/gpu")
        rows = sorted(row(case) for case in ElementTree.parse(results).iter("testcase") if case.get("name"))
    if code is None:
        rows.append(("the other tests", "not run", SECONDS, "out of time"))
    return rows, code == 0 and any(result == "ok" for _, result, _, _ in rows)


def benchmark(tiny):
    """Its row, and whether it has not failed."""
    if not torch.cuda.is_available():
        return [("the benchmark", "not run", 0, "needs CUDA")], True
    began = time.monotonic()
    code = run(SECONDS, "-m", "benchmarks.speed", "--rounds=1", "gpu_tiny" if tiny else "gpu")
    result, reason = {0: ("ok", "its table is above"), None: ("not run", "out of time")}.get(code, ("FAILED", ""))
    return [("the benchmark", result, time.monotonic() - began, reason)], code == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("tests", "benchmark"))
    parser.add_argument("--tiny", action="store_true", help="a benchmark so small that it only shows that it runs")
    parser.add_argument("--processes", type=int, default=4, help="for the tests")
    args = parser.parse_args()
    parts = {"tests": lambda: tests(args.processes), "benchmark": lambda: benchmark(args.tiny)}
    results = [part() for name, part in parts.items() if args.only in (None, name)]
    table = [each for rows, _ in results for each in rows]
    print(tabulate(table, ["on the GPU", "result", "seconds", ""], "github", floatfmt=".0f"))
    return 0 if all(has_passed for _, has_passed in results) else 1


if __name__ == "__main__":
    sys.exit(main())
