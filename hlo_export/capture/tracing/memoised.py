"""Functions under `lru_cache`. A trace runs them itself, so that no stand-in is left in their caches.

That is right only if the result depends on the arguments alone, and nothing changes it afterwards.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hlo_export.capture.dependence import origins
from hlo_export.capture.tracing.deferred import nested_members
from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.numbers import Number
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.unknown import Unknown
from hlo_export.errors import CaptureError

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


def call(tracer: Tracer, callee: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `callee`, which caches `function`."""
    wrapper = callee
    if type(callee) is types.MethodType:
        wrapper, args = callee.__func__, (callee.__self__, *args)
    given = list(nested_members((args, kwargs)))
    is_plain = not any(
        isinstance(x, Number | Traced | Unknown) or tracer.texts.is_unresolved(x) for x in given
    )
    if is_plain and wrapper.cache_info().currsize:
        return wrapper(*args, **kwargs)
    key = (wrapper, args, *kwargs.items()) if is_plain else object()
    if key in tracer.memory.memoised:
        return tracer.memory.memoised[key]
    draws, started_at = tracer.b.draws, tracer.tick()
    tracer.memory.memoised[key] = result = function(*args, **kwargs)
    if tracer.b.draws != draws:
        raise tracer.b.refusal("the model caches random numbers", "draw them once, as a buffer")
    has_new_tensor = any(isinstance(x, Traced) for x in given)  # which no later call finds in the cache
    if tracer.session.snapshot.has(wrapper) and not has_new_tensor:
        if not set(origins(tracer, nested_members(result))) <= set(origins(tracer, given)):
            reason = "a cached result depends on more than its arguments, so later calls get an old one"
            raise tracer.b.refusal(reason, "pass in all that it depends on, or drop the cache")
        tracer.memory.kept.append((result, _versions(result, started_at), started_at, users_line()))
    return result


def _versions(result: Any, started_at: int) -> list[tuple[Any, int]]:
    """Return each part of `result`, with the count of writes to it if it is a new tensor."""
    return [
        (x, x.content.ref.writes if isinstance(x, Traced) and x.content.created_at > started_at else 0)
        for x in nested_members(result)
    ]


def check_unchanged(tracer: Tracer) -> None:
    """Raise `CaptureError` if the call has changed a cached result, which the next call would see."""
    for result, old, started_at, location in tracer.memory.kept:
        new = _versions(result, started_at)
        if [(id(x), writes) for x, writes in new] != [(id(x), writes) for x, writes in old]:
            lines = ["the model changes a cached result in place", *location.excerpt(), "fix: change a copy"]
            raise CaptureError("\n  ".join(lines))
