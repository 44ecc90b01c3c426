"""Log to MLflow. This module needs the `mlflow` extra."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from scaffold.writers.base import RunInfo, Writer, folder_name

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # mlflow reads this when it is imported.

from mlflow import MlflowClient
from mlflow.entities import Metric, Param


class MlflowWriter(Writer):
    """This writer logs to the MLflow store at `uri`. If `uri` is None, MLFLOW_TRACKING_URI names the store."""

    essential = False

    def __init__(self, uri: str | None = None, experiment: str = "scaffold") -> None:
        self.uri = uri
        self.experiment = experiment
        self.client: Any = None
        self.id = ""  # MLflow's id of the run
        # MLflow cannot delete points, so a resumed run must not send the steps that it redoes a second time.
        self.last_logged_step: dict[str, int] = {}  # by metric
        self.status = "FINISHED"

    def start(self, run: RunInfo) -> None:
        """Continue the MLflow run of an earlier launch, or create one."""
        experiment_id = self._connect()
        found = self.client.search_runs([experiment_id], f"tags.scaffold_id = '{run.id}'")
        self.status = "KILLED"  # `finish` or `fail` changes this.
        if found:
            self._continue_run(found[0])
        else:
            self._create_run(experiment_id, run)

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Log the scalars that MLflow does not have for this step yet."""
        self._ensure_run()
        milliseconds = int(time.time() * 1000)
        points = []
        for tag, value in scalars.items():
            key = folder_name(tag)  # MLflow's keys must be valid paths.
            if step > self.last_logged_step.get(key, -1):
                points.append(Metric(key, value, milliseconds, step))
        self.client.log_batch(self.id, metrics=points)

    def add_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Log the image as an artifact."""
        self._ensure_run()
        self.client.log_image(self.id, image, f"images/{folder_name(tag)}/{step:08d}.png")

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Log the text as an artifact."""
        self._ensure_run()
        self.client.log_text(self.id, text, f"text/{folder_name(tag)}/{step:08d}.txt")

    def finish(self, results: dict[str, float]) -> None:
        """Make `close` mark the run as finished."""
        self.status = "FINISHED"

    def fail(self) -> None:
        """Make `close` mark the run as failed."""
        self.status = "FAILED"

    def close(self) -> None:
        """End the MLflow run. A run that has stopped to be resumed later shows as killed."""
        if self.id:
            self.client.set_terminated(self.id, self.status)

    def _connect(self) -> str:
        """Create the client, and return the id of the experiment, which is created if it does not exist."""
        self.client = MlflowClient(self.uri)
        experiment = self.client.get_experiment_by_name(self.experiment)
        if experiment:
            return experiment.experiment_id
        artifact_location = None
        store = self.client.tracking_uri
        if store.startswith("sqlite:"):  # Keep the artifacts beside the database.
            database = Path(store.removeprefix("sqlite:///")).resolve()
            artifact_location = database.with_suffix(".artifacts").as_uri()
        return self.client.create_experiment(self.experiment, artifact_location)

    def _create_run(self, experiment_id: str, run: RunInfo) -> None:
        created = self.client.create_run(experiment_id, tags={"scaffold_id": run.id}, run_name=run.folder.name)
        self.id = created.info.run_id
        params = [Param(folder_name(key), str(value)) for key, value in run.config.items()]
        self.client.log_batch(self.id, params=params)

    def _continue_run(self, mlflow_run: Any) -> None:
        self.id = mlflow_run.info.run_id
        self.client.update_run(self.id, status="RUNNING")
        for key in mlflow_run.data.metrics:
            history = self.client.get_metric_history(self.id, key)
            self.last_logged_step[key] = max(point.step for point in history)

    def _ensure_run(self) -> None:
        """Create an MLflow run if `start` was never called, as in a script that uses this writer alone."""
        if not self.id:
            experiment_id = self._connect()
            self.id = self.client.create_run(experiment_id).info.run_id
