"""`Check`, the interface of everything that watches a run, and `Checks`, through which the loop calls them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from scaffold.base.findings import Finding, report
from scaffold.loading.batch import Batch


class Check:
    """Watches a run for one kind of problem. Override the moments that matter, and yield a `Finding` for each problem.

    Every rank calls every method, so a check may make collective calls.
    """

    def at_start(self) -> Iterable[Finding]:
        """The task is built and restored, and nothing has been written to the run folder."""
        return ()

    def before_first_batch(self, steps_done: int) -> Iterable[Finding]:
        """The training data is at its position, and this launch is about to read its first batch."""
        return ()

    def before_first_step(self, batch: Batch) -> Iterable[Finding]:
        """This launch's first batch has been read."""
        return ()

    def after_first_step(self, batch: Batch) -> Iterable[Finding]:
        """The body of the user's loop has run for the first time in this launch."""
        return ()

    def before_step(self, batch: Batch) -> Iterable[Finding]:
        """The user's loop is about to get a batch. This is called for every step, so it must be cheap."""
        return ()

    def after_step(self, batch: Batch, values: Mapping[str, Any]) -> Iterable[Finding]:
        """A step has ended, and returned `values`. This is called for every step, so it must be cheap."""
        return ()

    def before_save(self, step: int) -> Iterable[Finding]:
        """A checkpoint is about to be taken. It is taken despite a finding, which must be the same on all ranks."""
        return ()

    def at_end(self) -> Iterable[Finding]:
        """The training is over, and its last step is about to be saved."""
        return ()


class Checks:
    """Calls a list of checks."""

    def __init__(self, checks: list[Check]) -> None:
        self._methods: dict[str, list[Callable[..., Iterable[Finding]]]] = {}  # by moment; only those that do something
        for moment, default in vars(Check).items():
            if callable(default):
                overriding = [check for check in checks if getattr(type(check), moment) is not default]
                self._methods[moment] = [getattr(check, moment) for check in overriding]

    def find(self, moment: str, *arguments: Any) -> list[Finding]:
        """Call the method named `moment` on each check, and return the findings."""
        findings: list[Finding] = []
        for method in self._methods[moment]:
            findings += method(*arguments)
        return findings

    def run(self, moment: str, *arguments: Any) -> None:
        """Call the method named `moment` on each check, and report the findings."""
        for finding in self.find(moment, *arguments):
            report(finding)
