"""The current names of this library's classes and functions that a stored checkpoint may refer to by an older name.

A checkpoint names the class of each object that a step has created, and each function that such an object holds, such
as a hook. Add an entry here whenever one of those is moved or renamed.
"""

# The keys are the names in earlier releases. Both sides have the form `module:name`.
RENAMES = {
    "scaffold.loading.batches:Batch": "scaffold.loading.batch:Batch",
    "scaffold.loading.orders:Mixture": "scaffold.loading.mixture:Mixture",
    "scaffold.runs.stored:load_model": "scaffold.building.stored:load_model",
    "scaffold.training.learner:Ema": "scaffold.training.ema:Ema",
    # A copy of a compiled module has this function as its `forward`.
    "scaffold.training.recipe:_forward_of_class": "scaffold.training.module_setup:_forward_of_class",
}


def current_name(module: str, qualified_name: str) -> tuple[str, str]:
    """Return the module and the qualified name that a stored name has today. A method follows its class."""
    outermost, dot, rest = qualified_name.partition(".")
    renamed = RENAMES.get(f"{module}:{outermost}")
    if renamed is None:
        return module, qualified_name
    module, _, outermost = renamed.partition(":")
    return module, f"{outermost}{dot}{rest}"
