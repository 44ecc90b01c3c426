"""Applies a command's overrides to a stored run, for `scaffold eval` and `scaffold predict`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from omegaconf import DictConfig

from scaffold.building.stored import Restored, restored, with_weights
from scaffold.config.check import OwnKeys
from scaffold.config.resolve import absolute_address
from scaffold.folder.folder import RunFolder
from scaffold.launch.compose import Composer, enter_job_config, path_override, with_folder_names_quoted


class Settings(NamedTuple):
    """Holds a run's config with the overrides."""

    run: RunFolder
    config: DictConfig
    own_keys: OwnKeys
    typed_keys: list[str]
    weights: str | None  # what a typed `init_from` names. These weights replace those of the checkpoint's model.

    @classmethod
    def of(cls, run: RunFolder, overrides: list[str]) -> Self:
        """Compose the config as a resume would, but from this copy of the run even if its mirror is ahead."""
        overrides = with_folder_names_quoted(overrides)
        composer = Composer()
        composer.asks_mirrors = False
        config = enter_job_config(composer.compose([*overrides, path_override("resume", run.path)]), run.path)
        typed_keys = composer.keys_of(overrides)
        weights = None
        if "init_from" in typed_keys and config.init_from is not None:
            weights = absolute_address(config.init_from)
            config.init_from = run.config()["init_from"]
        return cls(run, config, composer.own_keys, typed_keys, weights)

    @contextmanager
    def restored(
        self, checkpoint: str | None, splits: list[str], place: tuple[int, int] = (0, 1)
    ) -> Iterator[Restored]:
        """Yield the task at a checkpoint. The arguments are those of the function `restored`."""
        skip = list(self.config.init_skip) if "init_skip" in self.typed_keys else []
        with (
            restored(self.run, self.config, self.own_keys, checkpoint, splits, place) as stored,
            with_weights(stored.task, self.weights, skip),
        ):
            yield stored
