"""The MLflow tracker, which needs the `mlflow` extra."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from scaffold.writers.base import RunInfo, Writer, folder_name

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read when mlflow is imported

from mlflow import MlflowClient
from mlflow.entities import Metric, Param


class MlflowWriter(Writer):
    """MLflow, at `uri` or, if that is None, wherever MLFLOW_TRACKING_URI points."""

    essential = False

    def __init__(self, uri: str | None = None, experiment: str = "scaffold") -> None:
        self.uri = uri
        self.experiment = experiment
        self.client: Any = None
        self.id = ""
        # The last step that MLflow has of each metric. It cannot forget, so steps that are redone are not sent again.
        self.logged: dict[str, int] = {}
        self.status = "FINISHED"

    def start(self, run: RunInfo) -> None:
        experiment = self._connect()
        found = self.client.search_runs([experiment], f"tags.scaffold_id = '{run.id}'")
        self.status = "KILLED"  # until `finish` says otherwise
        if not found:
            created = self.client.create_run(experiment, tags={"scaffold_id": run.id}, run_name=run.folder.name)
            self.id = created.info.run_id
            params = [Param(folder_name(key), str(value)) for key, value in run.config.items()]
            self.client.log_batch(self.id, params=params)
            return
        self.id = found[0].info.run_id
        self.client.update_run(self.id, status="RUNNING")
        for tag in found[0].data.metrics:
            self.logged[tag] = max(point.step for point in self.client.get_metric_history(self.id, tag))

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        run = self._run()
        now = int(time.time() * 1000)
        points = [Metric(folder_name(tag), value, now, step) for tag, value in scalars.items()]
        self.client.log_batch(run, metrics=[point for point in points if step > self.logged.get(point.key, -1)])

    def add_image(self, tag: str, image: np.ndarray, step: int) -> None:
        run = self._run()
        self.client.log_image(run, image, f"images/{folder_name(tag)}/{step:08d}.png")

    def add_text(self, tag: str, text: str, step: int) -> None:
        run = self._run()
        self.client.log_text(run, text, f"text/{folder_name(tag)}/{step:08d}.txt")

    def finish(self, results: dict[str, float]) -> None:
        self.status = "FINISHED"

    def fail(self) -> None:
        self.status = "FAILED"

    def close(self) -> None:
        if self.id:
            self.client.set_terminated(self.id, self.status)

    def _connect(self) -> str:
        self.client = MlflowClient(self.uri)
        if known := self.client.get_experiment_by_name(self.experiment):
            return known.experiment_id
        store = self.client.tracking_uri
        artifacts = Path(store.removeprefix("sqlite:///")).resolve().with_suffix(".artifacts").as_uri()
        return self.client.create_experiment(self.experiment, artifacts if store.startswith("sqlite:") else None)

    def _run(self) -> str:
        if not self.id:
            experiment = self._connect()
            self.id = self.client.create_run(experiment).info.run_id
        return self.id
