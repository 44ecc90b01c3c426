"""Notices whether a task's constructor changes a setting of its model, as in `model.config.pad_token_id = 0`.

`load_model` normally builds the model alone. After such a change, it must build the task too.
"""

from typing import Any

from torch import Tensor, nn

from scaffold.state.objects import PLAIN


class ModelSettings:
    """Remembers the plain public attributes of a model's modules, and of the objects that those hold directly."""

    def __init__(self, model: nn.Module) -> None:
        holders: dict[int, Any] = {}
        for module in model.modules():
            holders[id(module)] = module
            for value in _public_attributes(module).values():
                if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor):
                    holders[id(value)] = value
        self._before = [(holder, _settings_of(holder)) for holder in holders.values()]

    def have_changed(self) -> bool:
        """Return whether any of them differs now."""
        return any(_settings_of(holder) != settings for holder, settings in self._before)


def _public_attributes(holder: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(holder).items() if not name.startswith("_") and name != "training"}


def _settings_of(holder: Any) -> dict[str, str]:
    """Return the text of each attribute that is a plain value, or a list or a dict of those."""
    settings = {}
    for name, value in _public_attributes(holder).items():
        items = [value]
        if isinstance(value, dict):
            items = list(value.values())
        elif isinstance(value, list | tuple):
            items = list(value)
        if PLAIN.issuperset(map(type, items)):
            settings[name] = repr(value)
    return settings
