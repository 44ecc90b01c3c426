"""`torch.compile`, without its two silent ways of running eagerly."""

import logging
from types import MethodType
from typing import Any

from torch import nn

log = logging.getLogger(__name__)


def compile_module(module: nn.Module, dynamic: bool) -> None:
    """Compile a module in place. `dynamic` is never left to torch, which would go by the shapes a launch has seen."""
    if type(module).forward.__module__.startswith("torch."):  # torch starts no trace in its own code, as in Sequential.
        module.forward = MethodType(_forward_of_class, module)
    module.compile(dynamic=dynamic)
    logging.getLogger("torch._dynamo.convert_frame").addFilter(_warn_of_recompile_limit)


def _forward_of_class(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _warn_of_recompile_limit(record: logging.LogRecord) -> bool:
    """torch's own note of this does not reach the run's log, nor say what follows from it."""
    if "recompile_limit" in record.getMessage():
        log.warning(
            "torch.compile has reached its limit of recompilations, so steps of any further shape run uncompiled, "
            "and may round differently after a resume. Set compile=dynamic, or pad to fewer shapes."
        )
    return True
