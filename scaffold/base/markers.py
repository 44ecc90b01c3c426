"""Base classes that tell the checkpoint code how to treat the library's own objects when a task holds one."""

from typing import Any


class Handle:
    """An object that belongs to the launch and not to the experiment, like an open file. It is never saved."""

    __slots__ = ()


class SavesOwnState:
    """An object whose attributes are covered by its `state_dict`, so changes to them are not tracked."""

    __slots__ = ()

    def tracked_objects(self) -> dict[str, Any]:
        """Return the objects inside this one whose changes must still be tracked. Checkpoints store the keys."""
        return {}
