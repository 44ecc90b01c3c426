"""SHIM"""

from scaffold.checks.trace import TRACE_VARIABLE  # noqa: F401
