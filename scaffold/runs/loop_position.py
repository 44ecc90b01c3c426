"""Finds out whether a resume enters the user's code at the place at which the checkpoint was saved.

A resume runs the training function from its top, and continues at its first request for a step. Variables are restored
there, but Python cannot restore how far an outer `for` or an `enumerate` had got, or skip to a second loop.
"""

import ast
import functools
import linecache
from types import FrameType

from scaffold.state.changes import Lost

Position = list[str]  # for each running function, the statement from which it asks for steps
LOOP = "the loop's position"


def position_of(frames: list[FrameType]) -> Position:
    """Describe where these functions are, in a way that stays the same if other lines are edited."""
    position = []
    for frame in frames:
        lines = [line.strip() for line in linecache.getlines(frame.f_code.co_filename)]
        earlier = lines[frame.f_code.co_firstlineno : frame.f_lineno]
        if earlier:
            position.append(f"{frame.f_code.co_name}: {earlier[-1]} ({earlier.count(earlier[-1])})")
    return position


def lost_position(frames: list[FrameType]) -> Lost:
    """Return the reason why these functions, which are asking for a step, could not be put back where they are."""
    for frame in frames:
        for loop in _loops_in(frame.f_code.co_filename):
            if loop.lineno < frame.f_code.co_firstlineno or not loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0):
                continue
            if frame.f_lineno >= loop.body[0].lineno:
                return {
                    LOOP: f"the outer `for` in line {loop.lineno} would start again. Use one loop, and `step.epoch`"
                }
            if _counts_from_start(loop):
                return {LOOP: f"the `enumerate` in line {loop.lineno} would start again. Use `step` instead"}
    return {}


def _counts_from_start(loop: ast.For) -> bool:
    """Return whether a loop is over `enumerate` with a constant start, and its body reads the count."""
    call = loop.iter
    if not (
        isinstance(call, ast.Call) and ast.unparse(call.func) == "enumerate" and isinstance(loop.target, ast.Tuple)
    ):
        return False
    starts = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    counter = ast.unparse(loop.target.elts[0])
    names = [node for statement in loop.body for node in ast.walk(statement) if isinstance(node, ast.Name)]
    is_read = any(name.id == counter and isinstance(name.ctx, ast.Load) for name in names)
    return is_read and all(isinstance(start, ast.Constant) for start in starts)


def _loops_in(file: str) -> list[ast.For]:
    return _parse_loops("".join(linecache.getlines(file)))


@functools.cache
def _parse_loops(source: str) -> list[ast.For]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.For)]
    except SyntaxError:  # A notebook's cell may have lines that are not Python.
        return []
