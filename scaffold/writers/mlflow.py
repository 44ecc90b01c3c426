"""Log to MLflow. This module needs the `mlflow` extra.

MLflow's client retries a dead server for minutes, in the caller's thread. So the writer only queues what it is given,
a thread passes that on, and the client is in a helper process (`base/client.py`).
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scaffold.base import client
from scaffold.base.secrecy import masked
from scaffold.files import locked
from scaffold.writers.base import RunInfo, folder_name
from scaffold.writers.tracker import Row, Tracker, logged_since

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # mlflow reads this when it is imported.

from mlflow import MlflowClient, get_tracking_uri
from mlflow.entities import Metric, Param

log = logging.getLogger(__name__)
MOST_POINTS = 1000  # in one request, which is MLflow's limit
MOST_WAITING_ARTIFACTS = 200  # Beyond that, the oldest are dropped. The local writer has them all.
POLL_SECONDS = 0.2
LONGEST_PAUSE = 5.0  # seconds between two attempts
ATTEMPTS_AT_END = 3


class MlflowWriter(Tracker):
    """This writer logs to the MLflow store at `uri`. If `uri` is None, MLFLOW_TRACKING_URI names the store."""

    service = "mlflow"

    def __init__(self, uri: str | None = None, experiment: str = "scaffold") -> None:
        self.uri = uri or get_tracking_uri()
        self.id = ""  # MLflow's id of the run, once the store has answered
        self.status = "FINISHED"
        self._client = client.Client(partial(_Connection, self.uri, experiment))
        self._run: RunInfo | None = None
        self._rows: deque[Row] = deque()
        self._artifacts: deque[tuple[str, Any]] = deque(maxlen=MOST_WAITING_ARTIFACTS)
        self._unsent_files: deque[tuple[str, Path]] = deque()  # the local writer's, from earlier launches
        self._is_closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, run: RunInfo) -> None:
        """Continue the MLflow run of an earlier launch, or create one."""
        self._run = run
        self.status = "KILLED"  # `finish` or `fail` changes this.
        unsent = self.note_start(run)
        self._rows.extend(logged_since(run.folder, unsent))
        for path in sorted([*run.folder.glob("images/**/*.png"), *run.folder.glob("text/**/*.txt")]):
            if unsent is not None and path.stem.isdecimal() and int(path.stem) >= unsent:
                self._unsent_files.append((path.relative_to(run.folder).as_posix(), path))
        # If this launch replaces the MLflow run, the new one needs the whole curve.
        self._start_thread(list(logged_since(run.folder, 0)) if run.has_changed else [])

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Queue the scalars."""
        self._rows.append((step, scalars))
        self._start_thread()

    def add_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Queue the image, as an artifact."""
        self._artifacts.append((f"images/{folder_name(tag)}/{step:08d}.png", image.copy()))
        self._start_thread()

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Queue the text, as an artifact."""
        self._artifacts.append((f"text/{folder_name(tag)}/{step:08d}.txt", text))
        self._start_thread()

    def finish(self, results: dict[str, float]) -> None:
        """Make `close` mark the run as finished."""
        self.status = "FINISHED"

    def fail(self) -> None:
        """Make `close` mark the run as failed."""
        self.status = "FAILED"

    def close(self) -> None:
        """Wait for the queue, and end the MLflow run. A run that has stopped to be resumed later shows as killed."""
        if self._thread is not None:
            if "://" in self.uri and not self.uri.startswith(("sqlite:", "file:")):  # A new local store is just slow.
                self._client.hurry()
            self._is_closing.set()
            self._thread.join()

    def _start_thread(self, earlier_rows: Sequence[Row] = ()) -> None:
        if self._thread is None:  # A script that uses this writer alone never calls `start`.
            self._client.start()
            self._thread = threading.Thread(target=self._send_until_closed, args=[earlier_rows], daemon=True)
            self._thread.start()

    def _send_until_closed(self, earlier_rows: Sequence[Row]) -> None:
        is_open = has_warned = False
        pause = POLL_SECONDS
        attempts_at_end = 0
        while True:
            is_closing = self._is_closing.is_set()
            began_at = time.monotonic()
            try:
                if not is_open:
                    self.id = self._client.call("open", self._run, earlier_rows)
                is_open = True
                self._send_queues()
                if is_closing:
                    self._client.call("end", self.status)
                    self.note_delivered(self._run)
                    return
                pause = POLL_SECONDS
            except (client.ClientError, OSError) as error:
                if not has_warned:
                    remedy = "It is tried again, and the next launch sends what is missing"
                    log.warning("MlflowWriter failed. %s: %s", remedy, masked(str(error)))
                is_open, has_warned = False, True
                pause = min(2 * pause, LONGEST_PAUSE)
                attempts_at_end += self._is_closing.is_set()
                is_slow = time.monotonic() - began_at > LONGEST_PAUSE
                if attempts_at_end >= ATTEMPTS_AT_END or (attempts_at_end and is_slow):
                    return
            self._is_closing.wait(pause)

    def _send_queues(self) -> None:
        while self._rows:
            rows = [self._rows[index] for index in range(min(len(self._rows), MOST_POINTS))]
            self._client.call("add_rows", rows)
            for _ in rows:
                self._rows.popleft()
        for artifacts in (self._unsent_files, self._artifacts):
            while artifacts:  # One that fails is not tried again, since it could hold up all that follows.
                self._client.call("add_artifact", *artifacts.popleft())


class _Connection:
    """Makes the requests for one MLflow run, in the helper process."""

    def __init__(self, uri: str, experiment: str) -> None:
        self.id = ""
        self._last_step: dict[str, int] = {}  # by metric. MLflow cannot delete points, so none may be sent twice.
        self._is_refilled = False
        artifact_location = None
        with ExitStack() as stack:
            if uri.startswith("sqlite:"):
                database = Path(uri.removeprefix("sqlite:///")).resolve()
                artifact_location = database.with_suffix(".artifacts").as_uri()
                database.parent.mkdir(parents=True, exist_ok=True)
                # Two jobs of a sweep cannot create the tables at the same time.
                stack.enter_context(locked(database.with_name(f".{database.name}.lock"), wait=True))
            self._client = MlflowClient(uri)
            found = self._client.get_experiment_by_name(experiment)
            # If another job creates the experiment first, this fails, and the next attempt finds it.
            self._experiment_id = (
                found.experiment_id if found else self._client.create_experiment(experiment, artifact_location)
            )

    def open(self, run: RunInfo | None, earlier_rows: Sequence[Row]) -> str:
        """Find or create the MLflow run, and return its id. One that replaces an outdated run gets `earlier_rows`."""
        if run is None:
            self.id = self.id or self._client.create_run(self._experiment_id).info.run_id
            return self.id
        found = self._client.search_runs([self._experiment_id], f"tags.scaffold_id = '{run.id}'")
        if found:
            self._read_last_steps(found[0])
            if not self.id and self._is_outdated(found[0], run):
                self._client.delete_run(found[0].info.run_id)
                self._is_refilled = True
                found = []
        if found:
            self.id = found[0].info.run_id
            self._client.update_run(self.id, status="RUNNING")
        else:
            tags = {"scaffold_id": run.id, "scaffold_first_step": str(run.step)}
            self.id = self._client.create_run(self._experiment_id, tags=tags, run_name=run.folder.name).info.run_id
            self._last_step = {}
        if not found or not found[0].data.params:
            params = [Param(folder_name(key), str(value)) for key, value in run.config.items()]
            self._client.log_batch(self.id, params=params)
        if self._is_refilled:
            self.add_rows(earlier_rows)
            self._read_last_steps(self._client.get_run(self.id))
        return self.id

    def add_rows(self, rows: Sequence[Row]) -> None:
        """Send the points that are later than MLflow's last one of their metric."""
        milliseconds = int(time.time() * 1000)
        points = []
        for step, scalars in rows:
            for tag, value in scalars.items():
                key = folder_name(tag)  # MLflow's keys must be valid paths.
                if step > self._last_step.get(key, -1):
                    points.append(Metric(key, value, milliseconds, step))
        for start in range(0, len(points), MOST_POINTS):
            self._client.log_batch(self.id, metrics=points[start : start + MOST_POINTS])
            client.report_progress()

    def add_artifact(self, path: str, content: Path | str | np.ndarray) -> None:
        """Send a file, a text or an image."""
        if isinstance(content, Path):
            self._client.log_artifact(self.id, str(content), path.rpartition("/")[0])
        elif isinstance(content, str):
            self._client.log_text(self.id, content, path)
        else:
            self._client.log_image(self.id, content, path)

    def end(self, status: str) -> None:
        """Give the MLflow run its final status."""
        self._client.set_terminated(self.id, status)

    def _read_last_steps(self, found: Any) -> None:
        self._last_step = {}
        for key in found.data.metrics:
            history = self._client.get_metric_history(found.info.run_id, key)
            self._last_step[key] = max(point.step for point in history)
            client.report_progress()

    def _is_outdated(self, found: Any, run: RunInfo) -> bool:
        """Return whether the MLflow run has values that this launch makes untrue, since MLflow can change none."""
        begins_again = run.step == int(found.data.tags.get("scaffold_first_step", 0))
        has_later_points = max(self._last_step.values(), default=0) > run.step
        return run.has_changed and (begins_again or has_later_points)
