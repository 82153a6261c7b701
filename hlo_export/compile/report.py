"""What fell back to eager PyTorch, and why."""

import collections
import logging
from collections.abc import Collection

from lowering.ir import LoweringError, Obstacle

_LOG = logging.getLogger("hlo_export.compile")
_SEEN: dict[Obstacle, None] = {}


def fallbacks() -> list[Obstacle]:
    """List the ops that `torch.compile(backend="stablehlo")` has left to eager PyTorch.

    Returns:
        Obstacles, as `check_support` gives them, since the last `torch.compiler.reset()`.
    """
    return list(_SEEN)


def forget() -> None:
    _SEEN.clear()


def fall_back(obstacles: Collection[Obstacle], allowed: bool) -> None:
    if not obstacles:
        return
    if not allowed:
        raise LoweringError(obstacles)
    _SEEN.update(dict.fromkeys(obstacles))
    counts = collections.Counter(obstacle.op or "a whole graph" for obstacle in obstacles)
    ops = ", ".join(op if count == 1 else f"{op} ({count} times)" for op, count in counts.items())
    _LOG.warning("falling back to eager PyTorch for %s; hlo_export.fallbacks() tells why", ops)
