"""Name the folders of a sweep's jobs, so that repeating or widening the sweep finds each job again."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from scaffold.base.formats import flatten
from scaffold.base.patterns import matches_any
from scaffold.base.secrecy import masked_value
from scaffold.config.changes import as_stored
from scaffold.config.check import OwnKeys
from scaffold.config.schema import AUTO, FREE, on_resume
from scaffold.launch.compose import without_hydra
from scaffold.reports.records import find_runs, with_effective_defaults

LONGEST_WORDS = 80  # characters of a job's name, before its hash


class JobNames:
    """Chooses the folder name of each job of one sweep.

    A job is named after its swept values, so its name would change when a further key is swept. The jobs that are
    already in the sweep's folder are therefore recognised by their config, and keep their names.
    """

    def __init__(self, folder: Path, swept_keys: list[str], own_keys: OwnKeys) -> None:
        self._swept_keys = swept_keys
        self._own_keys = own_keys
        self._names_by_config: dict[str, list[str]] = {}
        for run in find_runs([folder]):
            # A job has stored the number that `batch.micro=auto` has found.
            as_auto = [] if "batch.micro" in swept_keys else [run.config | {"batch.micro": AUTO}]
            for config in (run.config, *as_auto):
                self._names_by_config.setdefault(self._comparable(config), []).append(run.folder.path.name)

    def resolve(self, *, _root_: DictConfig) -> str:
        """Resolve `${job_name:}`. OmegaConf passes the job's whole config as `_root_`."""
        overrides = OverridesParser.create().parse_overrides(list(_root_.hydra.overrides.task))
        swept_values = {}
        for override in overrides:
            if override.key_or_group in self._swept_keys:
                swept_values[override.key_or_group] = override.value()
        name = job_name(swept_values)

        flat_config = flatten(as_stored(without_hydra(_root_)))
        warmups = [flat_config["ema_warmup"]]
        if warmups == [None]:  # That means true for a new job, and the stored value for an existing one.
            warmups = [True, False]
        existing_names = []
        for warmup in warmups:
            effective = with_effective_defaults(flat_config | {"ema_warmup": warmup})
            existing_names += self._names_by_config.get(self._comparable(effective), [])
        if existing_names and name not in existing_names:
            return existing_names[0]
        return name

    def _comparable(self, flat_config: dict[str, Any]) -> str:
        """Return a text that is equal for two configs if they describe the same job."""
        with_defaults = flatten(self._own_keys.defaults) | flat_config
        relevant = {}
        for key, value in with_defaults.items():
            if value != {} and (on_resume(key) is not FREE or matches_any(key, self._swept_keys)):
                relevant[key] = value
        return json.dumps(relevant, sort_keys=True, default=str)


def job_name(values: dict[str, Any]) -> str:
    """Return a name such as `lr-0.001_seed-0_5d41402a`. The words are for people; the hash keeps names distinct."""
    pairs = []
    words = []
    for key in sorted(values):
        value = values[key]
        if isinstance(value, float) and value.is_integer():  # 1e3 and 1000 are the same job.
            value = int(value)
        pairs.append((key, value))
        short_key = key.rpartition(".")[2]
        words.append(f"{short_key}-{masked_value(key, value)}")
    text = "_".join(words) or "job"
    text = re.sub(r"[^A-Za-z0-9._-]+", "-", text)
    text = text[:LONGEST_WORDS].strip(".-")
    return f"{text}_{short_hash(pairs)}"


def short_hash(value: Any) -> str:
    """Return eight hexadecimal digits of a hash of the value's `repr`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
