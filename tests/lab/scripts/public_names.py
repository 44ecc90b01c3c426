"""Prints the arguments of each public name of whichever `scaffold` is on the path."""

import importlib
import inspect
import json

packages = [
    "scaffold",
    "scaffold.launch",
    "scaffold.training",
    "scaffold.writers",
    "scaffold.distributed",
    "scaffold.nested",
]
modules = ["env", "files", "images", "seeding", "sharding", "signals", "errors", "patterns", "training.schedules"]
found = {}


def add(name, value):
    try:
        found[name] = list(inspect.signature(value).parameters)
    except (TypeError, ValueError):
        found[name] = []


for module in map(importlib.import_module, packages + ["scaffold." + name for name in modules]):
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    for name in getattr(module, "__all__", own):
        if not name.startswith("_"):
            add(f"{module.__name__}.{name}", value := getattr(module, name))
            for member, method in inspect.getmembers(value) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    add(f"{module.__name__}.{name}.{member}", method)
del found["scaffold.launch.Run"]  # Only the launcher constructs one.
print(json.dumps(found))
