"""Running the stages of the compiler so that each can be seen: its time, its progress and its graph.

`HLO_EXPORT_DUMP=folder` writes the graph after each pass, and `HLO_EXPORT_CHECK_PASSES=1` verifies it.
"""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from lowering.ir.dumps import dump
from lowering.ir.verifier import InvalidGraph
from lowering.progress import progress

_LOG = logging.getLogger("hlo_export.stages")


class Inspectable(Protocol):
    """A graph, or something that holds one. `str` gives its text."""

    def verify(self) -> None: ...


_Subject = TypeVar("_Subject", bound=Inspectable)


@contextlib.contextmanager
def stage(name: str, *, level: int = logging.INFO) -> Iterator[None]:
    """Show `name` as progress while the block runs, and then log how long it took."""
    start = time.perf_counter()
    outcome = "stopped after"
    try:
        with progress(name):
            yield
        outcome = "took"
    finally:
        _LOG.log(level, "%s %s %.3f s", name, outcome, time.perf_counter() - start)


def record(name: str, subject: Inspectable, *, is_new: bool = True) -> None:
    """Dump and verify what the stage `name` has made, as far as the environment asks for that."""
    dump(name, subject.__str__)
    if is_new and os.environ.get("HLO_EXPORT_CHECK_PASSES", "").strip() not in ("", "0"):
        try:
            subject.verify()
        except InvalidGraph as error:
            raise InvalidGraph(f"the graph is invalid after {name}: {error}") from None


def run_pass(
    target: str, function: Callable[..., _Subject], subject: _Subject, /, *args: Any, **kwargs: Any
) -> _Subject:
    """Return `function(subject, ...)`, run as a stage that is named after the target and the function."""
    name = f"{target}.{function.__name__}"
    with stage(name, level=logging.DEBUG):
        result = function(subject, *args, **kwargs)
    record(name, result, is_new=result is not subject)
    return result


def run_passes(target: str, passes: Iterable[Callable[[_Subject], _Subject]], subject: _Subject) -> _Subject:
    """Return `subject` after each of `passes` in turn. A pass that changes nothing may return its input."""
    for function in passes:
        subject = run_pass(target, function, subject)
    return subject
