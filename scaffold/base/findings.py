"""What a check has found, and the one place that decides what happens then."""

import logging
from typing import NamedTuple

from scaffold.errors import Mistake

log = logging.getLogger(__name__)


class Finding(NamedTuple):
    """A reason to doubt that a run gives the result that its author expects."""

    name: str  # short, and the same for each finding of this kind, such as "replicas_differ"
    message: str  # the cause and the remedy
    stops_run: bool = False


def report(finding: Finding) -> None:
    """Raise a `Mistake` if the finding stops the run, and otherwise log a warning."""
    if finding.stops_run:
        raise Mistake(finding.message)
    log.warning("%s", finding.message)
