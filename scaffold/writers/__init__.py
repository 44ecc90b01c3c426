"""Writers record scalars, images and text. Each one also works alone in any script. `base.py` has the interface."""

from scaffold.writers.base import RunInfo, Writer, Writers
from scaffold.writers.console import ConsoleWriter
from scaffold.writers.local import LocalWriter
from scaffold.writers.tensorboard import TensorboardWriter

__all__ = ["ConsoleWriter", "LocalWriter", "RunInfo", "TensorboardWriter", "Writer", "Writers"]
