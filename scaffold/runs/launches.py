"""The record of each launch of a run: its config, environment and code, and what changed since the last."""

import logging
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from scaffold.files import write_text
from scaffold.runs import provenance
from scaffold.runs.changes import described
from scaffold.runs.drift import drift, load_code
from scaffold.runs.folder import RunFolder

log = logging.getLogger(__name__)


def record_launch(
    folder: RunFolder, earlier: list[dict[str, Any]], config: dict[str, Any], env: str, **facts: Any
) -> dict[str, Any]:
    """Write a launch's files, and return its entry for `status.json`."""
    here = folder.launch(len(earlier) + 1)
    here.mkdir(parents=True, exist_ok=True)
    launch = {"time": datetime.now().astimezone().isoformat(timespec="seconds"), **facts}
    launch |= {"threads": torch.get_num_threads(), "code": "code", "drift": []}
    code = provenance.snapshot()
    if not earlier:
        provenance.store(code, folder.path / "code")
        write_text(folder.path / "env.txt", env)
    else:
        last = earlier[-1]
        launch |= {"code": last["code"], "drift": drift(load_code(folder.path / last["code"]), code)}
        if launch["drift"]:
            provenance.store(code, here / "code")
            launch["code"] = (here / "code").relative_to(folder.path).as_posix()
        launch["drift"] += [
            f"{key}: {last[key]} -> {launch[key]}" for key in ("processes", "threads") if last[key] != launch[key]
        ]
    for line in launch["drift"]:
        log.warning("Changed since the last launch, %s", line)
    if launch["changes"]:
        log.info("Changed after step %d: %s", launch["step"], described(launch["changes"]))
    write_text(here / "env.txt", env)
    write_config(here, config)
    return launch


def write_config(folder: Path, config: dict[str, Any]) -> None:
    write_text(folder / "config.yaml", OmegaConf.to_yaml(config))
