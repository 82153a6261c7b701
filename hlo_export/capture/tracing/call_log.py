"""Logs of the PyTorch functions that a model calls, in a trace or an eager run, and their comparison.

A trace's log holds symbolic sizes, its guards, and a `Choice` where paths were joined, and a `Repeat` for a
loop. An eager run's log must be one of its readings at that run's sizes.
"""

import dataclasses
import inspect
import itertools
import math
import types
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch

from hlo_export.capture.internals import CONTROL_FLOW_FOLDER, GRADIENT_CLIPPERS
from hlo_export.capture.tracing.frames import model_stack, users_line
from hlo_export.capture.tracing.provisional import Provisional
from lowering.aten.refs import leaves_of
from lowering.ir import Location
from shape_inference import Condition, Shape, evaluate, names_in
from shape_inference.conditions import condition_names, holds

Point = Mapping[str, int]

ANY: Any = type("Any", (), {"__repr__": lambda self: "..."})()  # what the trace knows only at run time
SEVERAL: Any = object()  # any number of arguments
STOP: Any = object()  # the trace got no further

_COMPARED = (type(None), bool, int, float, complex, str, torch.dtype, type(Ellipsis))
_ANSWERED_BY_STAND_INS = frozenset({"contiguous", "__deepcopy__", "__get__", "detach", "requires_grad_"})
_MATCHED = -1  # as a position in the eager log

UNLOGGED: set[types.CodeType] = {inspect.unwrap(function).__code__ for function in GRADIENT_CLIPPERS}


def unlogged(function: Callable[..., Any]) -> Any:
    """Mark a function whose own calls differ between a trace and an eager run, as a substitute's do."""
    UNLOGGED.add(function.__code__)
    return function


@dataclasses.dataclass(frozen=True)
class TensorUse:
    identity: Any  # which tensor it is, in terms of its own log
    dtype: torch.dtype
    shape: Shape


@dataclasses.dataclass(frozen=True)
class Formula:
    """A float that depends on sizes."""

    at: Callable[[Point], float | None]  # None where more than the point decides it


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    arguments: Sequence[Any]
    results: Sequence[Any]
    location: Location
    stack: Sequence[types.CodeType]


@dataclasses.dataclass(frozen=True)
class Choice:
    logs: Sequence[Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Repeat:
    """The log of a loop's round, whose number is the Dim `counter`."""

    log: Sequence[Any]
    counter: str = ""
    first: int = 0
    end: Any = ANY


class Recorder:
    """Describes the calls of an eager run. A trace's recorder also knows its stand-ins."""

    def __init__(self, held: Collection[torch.Tensor]) -> None:
        self._held = {id(x) for x in held}
        self._identities: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._count = itertools.count()

    def identity(self, x: torch.Tensor) -> Any:
        if id(x) not in self._identities or self._identities[id(x)][0]() is not x:
            self._identities[id(x)] = weakref.ref(x), next(self._count)
        return self._identities[id(x)][1]

    def is_from_inputs(self, x: torch.Tensor, calls: Sequence[Call]) -> bool:
        """Whether a run has computed `x` from its inputs, which are the results of its first call."""
        reference, identity = self._identities.get(id(x), (None, None))
        if reference is None or reference() is not x:
            return False
        found: set[Any] = set()
        for call in calls:
            if call is calls[0] or any(getattr(each, "identity", None) in found for each in call.arguments):
                found.update(each.identity for each in call.results if isinstance(each, TensorUse))
        return identity in found

    def described(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_nested:
                return ANY
            identity = ("held", id(value)) if id(value) in self._held else self.identity(value)
            return TensorUse(identity, value.dtype, tuple(value.shape))
        if isinstance(value, Provisional):
            return SEVERAL
        if isinstance(value, np.generic):
            return value.item()
        return value if type(value) in _COMPARED else ANY

    def all_described(self, values: Any) -> list[Any]:
        found: list[Any] = []
        for leaf in leaves_of(values):
            parts = (leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else (leaf,)
            found += map(self.described, parts)
        return found

    def call(self, name: str, arguments: Sequence[Any], result: Any) -> Call | None:
        """Return the entry for a call that has returned, unless it only asked something of a tensor."""
        if name in _ANSWERED_BY_STAND_INS or name.startswith("mark_tensor"):  # whose id is new in each run
            return None
        tensors = [x for x in leaves_of(result) if isinstance(x, torch.Tensor)]
        if not (tensors or name in ("__setitem__", "return")):
            return None
        stack = [frame.f_code for frame in model_stack()]
        return Call(name, arguments, list(map(self.described, tensors)), users_line(), stack)


@dataclasses.dataclass(frozen=True)
class Difference:
    eager: str
    traced: str
    location: Location


class Comparison:
    """Of one eager run with the log of a trace."""

    def __init__(
        self, calls: Sequence[Call], point: Point, is_complete: bool, skipped: Collection[tuple[str, str]]
    ) -> None:
        """If the run is not complete, it ended in an error. `skipped` names more `unlogged` functions."""
        self._skipped = {*skipped, *map(name_of_code, UNLOGGED)}
        self._verdicts: dict[int, bool] = {}
        self._calls = [call for call in calls if self._counts(call)]
        self._point = point
        self._is_complete = is_complete
        self._sizes: dict[Any, Any] = {}
        self._same: dict[Any, set[Any]] = {}  # for a tensor of the trace, the run's that it may stand for
        self._furthest: tuple[int, Call | None] = -1, None

    def difference(self, log: Sequence[Any]) -> Difference | None:
        """Return the place where the reading of `log` that gets furthest parts from the run, if all do."""
        if self._follow(log, {0}) & {_MATCHED, len(self._calls)}:
            return None
        position, traced = self._furthest
        if traced is None:  # no path has these sizes, so the export does not serve them
            return None
        eager = self._calls[min(position, len(self._calls) - 1)]
        location = eager.location if eager.location.file else traced.location
        return Difference(self._spelt(eager), self._spelt(traced), location)

    def _counts(self, call: Call) -> bool:
        if all(map(self._verdicts.get, map(id, call.stack))):  # the usual case, without a loop in Python
            return True
        for code in call.stack:
            if id(code) not in self._verdicts:
                is_control_flow = CONTROL_FLOW_FOLDER in code.co_filename  # whose bodies run once in a trace
                self._verdicts[id(code)] = not is_control_flow and name_of_code(code) not in self._skipped
            if not self._verdicts[id(code)]:
                return False
        return True

    def _follow(self, log: Sequence[Any], positions: set[int]) -> set[int]:
        """Return where in the run a reading of `log` can end, if it starts at one of `positions`."""
        entries = itertools.takewhile(lambda entry: entry is not STOP, log)
        if not all(self._may_hold(entry) for entry in entries if isinstance(entry, Condition)):
            return set()
        for entry in log:
            if entry is STOP:
                return {_MATCHED} if positions else set()
            if isinstance(entry, Choice):
                positions = set().union(*(self._follow(each, positions) for each in entry.logs))
            elif isinstance(entry, Repeat):
                positions = self._repeat(entry, positions)
            elif isinstance(entry, Call) and self._counts(entry):
                positions = {after for each in positions if (after := self._step(entry, each)) is not None}
        return positions

    def _repeat(self, loop: Repeat, positions: set[int]) -> set[int]:
        """Where the point does not decide the number of rounds, the loop may end after any."""
        point, sizes, end = self._point, self._sizes, self._value(loop.end)
        ends = set(positions) if end is ANY else set()
        for number in itertools.count(loop.first) if end is ANY else range(loop.first, end):
            self._point, self._sizes = {**point, loop.counter: number}, {}
            positions = self._follow(loop.log, positions) - ends
            ends |= positions if end is ANY else set()
            if not positions:
                break
        self._point, self._sizes = point, sizes
        return ends | positions

    def _may_hold(self, guard: Condition) -> bool:
        return not condition_names(guard) <= self._point.keys() or holds(guard, self._point)

    def _step(self, traced: Call, position: int) -> int | None:
        if position == _MATCHED or (position == len(self._calls) and not self._is_complete):
            return _MATCHED
        eager = self._calls[position] if position < len(self._calls) else None
        if eager is None or not self._are_alike(traced, eager):
            self._furthest = max(self._furthest, (position, traced), key=lambda pair: pair[0])
            return None
        for ours, theirs in zip(traced.results, eager.results, strict=False):
            is_new = (
                ours not in traced.arguments
            )  # in a loop, an operand that is written is another each time
            if is_new and isinstance(ours, TensorUse) and isinstance(theirs, TensorUse):
                self._same.setdefault(ours.identity, set()).add(theirs.identity)
        return position + 1

    def _are_alike(self, traced: Call, eager: Call) -> bool:
        if any(each is SEVERAL for each in traced.arguments):
            return eager.name in traced.name.split()
        if (traced.name, len(traced.arguments)) != (eager.name, len(eager.arguments)):
            return False
        return all(map(self._is_alike, traced.arguments, eager.arguments))

    def _is_alike(self, traced: Any, eager: Any) -> bool:
        traced = self._value(traced)
        if traced is ANY or eager is ANY:
            return True
        if isinstance(traced, TensorUse) and isinstance(eager, TensorUse):
            if (traced.dtype, len(traced.shape)) != (eager.dtype, len(eager.shape)):
                return False
            if isinstance(traced.identity, tuple) and traced.identity != eager.identity:
                return False
            is_same = traced.identity not in self._same or eager.identity in self._same[traced.identity]
            is_same = is_same or traced.identity is None
            return is_same and all(map(self._is_alike, traced.shape, eager.shape))
        if isinstance(traced, float) and isinstance(eager, float):
            return math.isclose(traced, eager, rel_tol=1e-6) or (math.isnan(traced) and math.isnan(eager))
        return bool(traced == eager)

    def _value(self, traced: Any) -> Any:
        if isinstance(traced, Formula):
            value = traced.at(self._point)
            return ANY if value is None else value
        if not isinstance(traced, sympy.Expr):
            return traced
        if traced not in self._sizes:
            is_known = names_in(traced) <= self._point.keys()
            self._sizes[traced] = evaluate(traced, self._point) if is_known else ANY
        return self._sizes[traced]

    def _spelt(self, call: Call) -> str:
        def spelt(argument: Any) -> str:
            if not isinstance(argument, TensorUse):
                return repr(self._value(argument))
            return str(argument.dtype).removeprefix("torch.") + str(list(map(self._value, argument.shape)))

        return f"{call.name}({', '.join(map(spelt, call.arguments[:8]))})"


def name_of_code(code: types.CodeType) -> tuple[str, str]:
    """Return what a function's code has in common with its copy that has hooks."""
    return code.co_filename, code.co_qualname
