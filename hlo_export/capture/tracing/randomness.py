"""Random numbers and clocks, which must never become constants of the graph by chance.

A generator that the call has seeded gives the same numbers each time, so those are constants. From any other,
PyTorch's draws become random ops, and those of Python and NumPy are `Unknown`.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import math
import operator
import os
import pickle
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch

from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.signals import Refusal
from hlo_export.capture.tracing.unknown import Unknown
from hlo_export.errors import CaptureError
from lowering.aten.context import Context
from lowering.aten.internals import outside_modes
from lowering.ir import Location

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_SEEDED_CLASSES = (random.Random, np.random.RandomState, np.random.BitGenerator)
_DRAW_NOTHING = frozenset("seed getstate setstate get_state set_state".split())
_CLOCKS = "time time_ns perf_counter perf_counter_ns monotonic monotonic_ns process_time".split()
_CALENDARS = frozenset({"now", "utcnow", "today"})
_ANY_NUMBER = (-math.inf, math.inf)


def default_generators() -> list[Any]:
    return [random.random.__self__, np.random.random.__self__, torch.default_generator]  # type: ignore[attr-defined]


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        with outside_modes():
            return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(getattr(generator, "bit_generator", generator).state)


def set_state(generator: Any, state: Any) -> None:
    """The inverse of `state_of`."""
    if isinstance(generator, torch.Generator):
        with outside_modes():
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    else:
        generator.bit_generator.state = pickle.loads(state)


def advance(generator: Any) -> None:
    """Draw a few numbers, so that the state is none that a seed gives."""
    if isinstance(generator, torch.Generator):
        with outside_modes():
            torch.rand(3, generator=generator, device=generator.device)
    else:
        generator.random()


class Generators:
    """Knows which generators the running call has seeded, by their states."""

    def __init__(self, held: Iterable[Any]) -> None:
        self._unseeded: set[Any] = {None}
        self._draws: dict[Any, int] = {}  # how many came before each state of PyTorch's generator
        for generator in held:
            advance(generator)
            self.note_unseeded(generator)

    def note_unseeded(self, generator: Any) -> None:
        self._unseeded.add(state_of(generator))

    def is_seeded(self, generator: Any) -> bool:
        return state_of(generator) not in self._unseeded

    @contextlib.contextmanager
    def drawing(self, b: Context) -> Iterator[None]:
        """Lower a random op. After `set_rng_state`, as in a checkpoint, it draws what the op there drew."""
        count = b.draws
        b.draws = first = self._draws.setdefault(state_of(torch.default_generator), count)
        try:
            yield
        finally:
            b.draws += count - first
        if b.draws != count:
            advance(torch.default_generator)
            self.note_unseeded(torch.default_generator)


class Draw(Unknown):
    """A test on it goes both ways. That is refused only if the two paths compute different things."""

    def __init__(self, tracer: Tracer, source: str, location: Location, span: Any = _ANY_NUMBER) -> None:
        self._tracer = tracer
        self._source = source
        self._location = location
        self._span = span  # its least and greatest value
        self._flag = ""
        tracer.has_deferred = True

    def _error(self) -> CaptureError:
        reason = f"the result depends on {self._source}, which would be the same in every call of the export"
        fix = (
            "fix: draw with torch, as in torch.rand(()), seed the generator in forward, or pass the value in"
        )
        return CaptureError("\n  ".join([reason, *self._location.excerpt(), fix]))

    def read(self) -> NoReturn:
        raise Refusal(self._error())

    def read_identity(self) -> None:
        """It is never None."""

    def derived(self) -> Draw:
        return Draw(self._tracer, self._source, self._location)

    def compared(self, relation: str, other: Any) -> Any:
        if type(other) in (int, float) and relation not in ("eq", "ne") and self._span != _ANY_NUMBER:
            outcomes = {getattr(operator, relation)(end, other) for end in self._span}
            if len(outcomes) == 1:
                return outcomes.pop()
        return self.derived()

    def __mul__(self, other: Any) -> Any:
        is_turned_off = self._span != _ANY_NUMBER and type(other) in (int, float) and other == 0
        return 0.0 if is_turned_off else self.derived()

    __rmul__ = __mul__

    def __bool__(self) -> bool:
        self._flag = self._flag or self._tracer.b.forbidden_name(self._error())
        b = self._tracer.b
        return b.branch(b.constant(np.zeros((), bool), name=self._flag))

    def text(self, template: str = "") -> str:
        return self._tracer.texts.for_value(self, self.read)


class Time(Draw):
    """A sum of readings of a clock, and of a known number. A call takes no time, so no deadline passes."""

    def __init__(self, tracer: Tracer, location: Location, readings: int = 1, offset: Any = 0) -> None:
        super().__init__(tracer, "the time", location)
        self._readings = readings
        self._offset = offset

    def _plus(self, other: Any, sign: int) -> Any:
        if isinstance(other, Time):
            readings, offset = other._readings, other._offset
        elif isinstance(other, int | float | torch.SymInt | torch.SymFloat):
            readings, offset = 0, other
        else:
            return self.derived()
        return Time(
            self._tracer, self._location, self._readings + sign * readings, self._offset + sign * offset
        )

    def __add__(self, other: Any) -> Any:
        return self._plus(other, 1)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self._plus(other, -1)

    def compared(self, relation: str, other: Any) -> Any:
        gap = self - other
        if isinstance(gap, Time) and not gap._readings:
            return getattr(operator, relation)(gap._offset, 0)
        return self.derived()


class Date(Draw):
    """Its attributes and methods give more that is unknown, such as the text for a log."""

    def derived(self) -> Date:
        return Date(self._tracer, self._source, self._location)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name.startswith("_") else self.derived()

    def __call__(self, *args: Any, **kwargs: Any) -> Date:
        return self.derived()


def replacement(tracer: Tracer, callee: Any) -> Callable[..., Any] | None:
    """Return what to call in place of a function that draws, seeds or reads a clock."""
    owner = getattr(callee, "__self__", None)
    if owner is time and callee.__name__ in _CLOCKS:
        return lambda: Time(tracer, users_line())
    if (owner is datetime.datetime or owner is datetime.date) and callee.__name__ in _CALENDARS:
        return lambda *zone, **named: Date(tracer, "the date", users_line())
    if callee is os.urandom:
        return lambda size: Draw(tracer, "os.urandom()", users_line())
    if callee is np.random.default_rng or (isinstance(callee, type) and issubclass(callee, _SEEDED_CLASSES)):
        return functools.partial(_seeded, tracer, callee, None)
    if callee is np.random.seed or callee is torch.seed:
        return functools.partial(
            _seeded, tracer, callee, default_generators()[2 if callee is torch.seed else 1]
        )
    if not issubclass(type(owner), GENERATORS):
        return None
    if callee.__name__ == "seed":
        return functools.partial(_seeded, tracer, callee, owner)
    if isinstance(owner, torch.Generator) or callee.__name__ in _DRAW_NOTHING:
        return None
    return None if tracer.generators.is_seeded(owner) else functools.partial(_drawn, tracer, callee.__name__)


def _seeded(tracer: Tracer, callee: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Seed `generator`, or make one. Without a seed, or with one from a clock, its numbers stay unknown."""
    seeds = [*args, *kwargs.values()]
    if any(isinstance(seed, Draw) for seed in seeds):
        args, kwargs, seeds = (), {}, []
    result = callee(*(operator.index(x) if isinstance(x, torch.SymInt) else x for x in args), **kwargs)
    if all(seed is None for seed in seeds):
        tracer.generators.note_unseeded(result if generator is None else generator)
    return result


def _only_outcome(name: str, args: Any) -> Any:
    """Return what a draw must give, as when its noise is turned off, or None if it may vary."""
    match name, *args:
        case "choice", [only]:
            return only
        case "uniform", int() | float() as low, int() | float() as high if low == high:
            return float(low)
        case "gauss" | "normal" | "normalvariate", int() | float() as mean, int() | float() as spread if (
            spread == 0
        ):
            return float(mean)
        case "randint", int() as low, int() as high if low == high:
            return low
        case "binomial", int() as count, int() | float() as chance if chance in (0, 1):
            return count * int(chance)
    return None


def _drawn(tracer: Tracer, name: str, /, *args: Any, **kwargs: Any) -> Any:
    span = _ANY_NUMBER
    if name in ("random", "rand", "random_sample") and not args and not kwargs:
        span = 0.0, math.nextafter(1.0, 0.0)
    elif name == "uniform" and len(args) in (0, 2) and not kwargs and {*map(type, args)} <= {int, float}:
        span = tuple(sorted(args or (0.0, 1.0)))
        span = span if span != (0, 1) else (0.0, math.nextafter(1.0, 0.0))
    elif name in ("gauss", "normalvariate") or (name in ("normal", "randn") and not args and not kwargs):
        span = -sys.float_info.max, sys.float_info.max
    if (certain := _only_outcome(name, args) if not kwargs else None) is not None:
        return certain
    draw = Draw(tracer, f"a draw of Python's or NumPy's {name}()", users_line(), span)
    if name != "shuffle":
        return draw
    if not args or not isinstance(args[0], list):
        draw.read()
    args[0][:] = [draw] * len(args[0])
    return None
