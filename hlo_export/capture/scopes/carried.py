"""What a loop hands from each round to the next, as a function of the round's number.

Each kind is a guess from what one round did to a place. `load` gives the value at the start of any round,
`store` confirms that such a round leaves the value for the next, and `final` gives what the last one leaves.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from hlo_export.capture import trees
from hlo_export.capture.scopes.scope import Scope, is_float, is_same
from hlo_export.capture.tracing.history import Step
from hlo_export.capture.tracing.numbers import Int
from hlo_export.capture.tracing.reals import loaded_float, stored_float
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.capture.tracing.unknown import Unknown
from hlo_export.interface.fields import attributes_of, fields_of
from lowering.aten.internals import pytree
from lowering.aten.refs import Ref
from lowering.aten.rules.indexing.items import item
from lowering.ir import Tensor
from lowering.library.views import fit
from shape_inference import Shape, Size, SizeEnv, all_of, eq, evaluate, le, names_in, substitute

_LARGE = 1 << 40


class Differs(Exception):
    """The rounds are not all the same, at least from this one on."""


@dataclasses.dataclass(eq=False)
class Slot:
    """One value of the `while`. Without a `start`, it is a stack with a row for each round."""

    start: Callable[[], Tensor] | None
    parameter: Tensor
    result: Tensor = dataclasses.field(init=False)
    final: Tensor = dataclasses.field(init=False)  # which may be padded


@dataclasses.dataclass
class Loop:
    """A round whose number is the Dim `counter`, from `first` to before `end`."""

    tracer: Tracer
    site: Hashable
    counter: Any
    first: int
    end: Size
    outer_dims: frozenset[str]
    slots: list[Slot] = dataclasses.field(default_factory=list)
    sizes: SizeEnv = dataclasses.field(init=False)  # as the round left them
    outputs: list[tuple[Sequence[Traced], Traced]] = dataclasses.field(
        default_factory=list
    )  # see `note_sharing`
    first_tensors: list[torch.Tensor] = dataclasses.field(default_factory=list)
    handed_on: list[Ref] = dataclasses.field(
        default_factory=list
    )  # the memory of the tensors that a round leaves
    private: list[Ref] = dataclasses.field(default_factory=list)  # those of them that the next round writes
    overwritten: list[Ref] = dataclasses.field(default_factory=list)  # and their stand-ins in this round
    containers: list[int] = dataclasses.field(default_factory=list)  # the ids of those that a round leaves

    @property
    def done(self) -> Size:
        return self.counter - self.first

    @property
    def count(self) -> Size:
        return self.end - self.first

    def slot(self, start: Callable[[], Tensor] | None, dtype: torch.dtype, shape: Sequence[Size]) -> Slot:
        self.slots.append(Slot(start, self.tracer.b.parameter(dtype, shape)))
        return self.slots[-1]

    def ordered_slots(self) -> list[Slot]:
        """Return them with the stacks last."""
        return sorted(self.slots, key=lambda slot: slot.start is None)

    def hand_on(self, x: Any, dtype: torch.dtype) -> Traced:
        """Note a tensor that a round leaves. It travels by value, so without any attribute."""
        if not isinstance(x, torch.Tensor) or x.dtype != dtype or isinstance(x, torch.nn.Parameter):
            raise Differs
        if len(vars(x := self.tracer.traced(x))) > 1:
            raise Differs
        self.handed_on.append(x.content.ref.root)
        return x

    def confirm_memory(self, before: Scope, own_memory: Sequence[Ref]) -> None:
        """What travels by value must share no memory that a later round writes."""
        first = [self.tracer.traced(x).content.ref.root for x in self.first_tensors]
        maybe_shared = self.tracer.memory.maybe_shared
        written = [ref for ref in before.written if ref not in own_memory]
        if not {*self.handed_on, *first, *maybe_shared}.isdisjoint(written):
            raise Differs
        if not set(self.overwritten).isdisjoint(self.handed_on) or len(set(self.containers)) < len(
            self.containers
        ):
            raise Differs
        for ref in self.private:
            if (
                ref is not ref.root
                or before.is_older(ref)
                or ref in maybe_shared
                or self.handed_on.count(ref) > 1
            ):
                raise Differs

    def in_round(self, size: Size, done: Size) -> Size:
        return self.tracer.b.sizes.simplify(substitute(size, {self.counter.name: self.first + done}))

    def is_by_number(self, *sizes: Size) -> bool:
        """Whether the round's number decides these sizes."""
        return names_in(*sizes) <= self.outer_dims | {self.counter.name}

    def confirm(self, sizes: Sequence[Size], expected: Sequence[Size]) -> None:
        if len(sizes) != len(expected) or not self.tracer.b.domain.proves(all_of(*map(eq, sizes, expected))):
            raise Differs

    def wrap(self, value: Tensor, like: Traced, is_dense: bool) -> Traced:
        step = Step(value.dtype, value.shape, joined_by=None if is_dense else self.site)
        return self.tracer.wrap(Ref(value), step, like.device)


class Carried:
    def load(self, loop: Loop) -> Any:
        raise NotImplementedError

    def store(self, loop: Loop, new: Any) -> None:
        raise NotImplementedError

    def final(self, loop: Loop) -> Any:
        raise NotImplementedError


@dataclasses.dataclass
class Guesser:
    """Sees the values before and after a round, while the sizes that it bound are still known."""

    tracer: Tracer
    before: Scope  # which began before that round
    outer_dims: frozenset[str]
    loop_started_at: int
    may_grow: bool  # a shape often changes only in the first round, by broadcasting
    is_typical: bool = True  # whether to guess that each round adds to an int what this one did
    own_memory: list[Ref] = dataclasses.field(default_factory=list)  # that only a carried tensor has

    def guess(self, old: Any, new: Any) -> Carried:
        olds, spec = self.flatten(old)
        news, new_spec = self.flatten(new)
        if spec != new_spec:
            raise Differs
        return _Tree(self, spec, list(map(self._leaf, olds, news)))

    def flatten(self, value: Any) -> tuple[list[Any], Any]:
        """Take `value` apart, into what can be put together again for each round."""
        if len(containers := self.containers_in(value)) > len(set(containers)):
            raise Differs
        return trees.flatten(value, self._stays_whole)

    def containers_in(self, value: Any) -> list[int]:
        """Return the ids of the mutable containers that `flatten` takes apart, one for each place."""
        if self._stays_whole(value):
            return []
        inside = _members(value)
        own = [] if inside is None or isinstance(value, tuple) else [id(value)]
        return own + [each for member in inside or () for each in self.containers_in(member)]

    def _stays_whole(self, x: Any) -> bool:
        """The identity of a container matters if another place holds it too."""
        if _members(x) is None:
            return False
        fields = None if isinstance(x, list | tuple | dict) else fields_of(x)
        if fields is not None and attributes_of(x).keys() != fields.keys():  # it holds more than those
            return True
        return self.before.snapshot.has(x) and self.before.snapshot.is_shared(x)

    def _leaf(self, old: Any, new: Any) -> Carried:
        if is_same(old, new):
            return _Constant(old)
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            return self._tensor(old, new)
        if _is_int(old) and _is_int(new):
            step = self.tracer.b.sizes.simplify(self.tracer.lowered(new) - self.tracer.lowered(old))
            return _Counter(old, step) if self.is_typical and names_in(step) <= self.outer_dims else _Int(old)
        if is_float(old) and is_float(new):
            return _Float(old)
        raise Differs

    def _tensor(self, old: torch.Tensor, new: torch.Tensor) -> Carried:
        b = self.tracer.b
        first, second = self.tracer.traced(old), self.tracer.traced(new)
        if (first.dtype, first.ndim, first.device) != (second.dtype, second.ndim, second.device):
            raise Differs
        pairs = zip(first.content.step.shape, second.content.step.shape, strict=True)
        growth = [0 if b.domain.proves(eq(m, n)) else b.sizes.simplify(n - m) for m, n in pairs]
        if any(n != 0 for n in growth):
            is_steady = self.may_grow and self.is_typical and names_in(*growth) <= self.outer_dims
            if not is_steady or not b.domain.proves(all_of(*(le(0, n) for n in growth))):
                raise Differs
        root = first.content.ref.root
        is_own = first.content.created_at > self.loop_started_at and root is first.content.ref
        holders = [x for x in self.before.snapshot.tensors.values() if isinstance(x, Traced)]
        is_own = is_own and sum(x.content.ref.root is root for x in holders) == 1
        is_written = root in self.before.written
        if is_written and not is_own:
            raise Differs
        self.own_memory += [root] if is_written else []
        is_dense = first.content.step.is_dense and second.content.step.is_dense
        return _Tensor(old, first.content.step.shape, growth, is_dense, is_written)


def _members(x: Any) -> Iterable[Any] | None:
    if isinstance(x, list | tuple | collections.deque):
        return x
    if isinstance(x, dict):
        return x.values()
    fields = None if isinstance(x, Unknown) else fields_of(x)
    return None if fields is None else fields.values()


def _is_int(x: Any) -> bool:
    return type(x) in (int, Int)


@dataclasses.dataclass
class _Tree(Carried):
    guesser: Guesser
    spec: Any
    parts: Sequence[Carried]

    def load(self, loop: Loop) -> Any:
        return pytree.tree_unflatten([part.load(loop) for part in self.parts], self.spec)

    def store(self, loop: Loop, new: Any) -> None:
        leaves, spec = self.guesser.flatten(new)
        loop.containers += self.guesser.containers_in(new)
        if spec != self.spec:
            raise Differs
        for part, leaf in zip(self.parts, leaves, strict=True):
            part.store(loop, leaf)

    def final(self, loop: Loop) -> Any:
        return pytree.tree_unflatten([part.final(loop) for part in self.parts], self.spec)


@dataclasses.dataclass
class _Constant(Carried):
    value: Any

    def load(self, loop: Loop) -> Any:
        return self.value

    def store(self, loop: Loop, new: Any) -> None:
        if not is_same(self.value, new):
            raise Differs

    final = load


@dataclasses.dataclass
class _Counter(Carried):
    """An int to which each round adds the same."""

    start: Any
    step: Size

    def _after(self, loop: Loop, rounds: Size) -> Size:
        return loop.tracer.lowered(self.start) + self.step * rounds

    def load(self, loop: Loop) -> Any:
        return loop.tracer.number(self._after(loop, loop.done))

    def store(self, loop: Loop, new: Any) -> None:
        if not _is_int(new):
            raise Differs
        loop.confirm([loop.tracer.lowered(new)], [self._after(loop, loop.done + 1)])

    def final(self, loop: Loop) -> Any:
        return loop.tracer.number(self._after(loop, loop.count))


@dataclasses.dataclass
class _Int(Carried):
    start: Any

    def load(self, loop: Loop) -> Any:
        tracer = loop.tracer
        self._slot = loop.slot(
            lambda: tracer.b.tensor(tracer.lowered(self.start), torch.int64), torch.int64, ()
        )
        return tracer.number(item(tracer.b, self._slot.parameter))

    def store(self, loop: Loop, new: Any) -> None:
        b = loop.tracer.b
        if not _is_int(new):
            raise Differs
        size = loop.tracer.lowered(new)
        # An int that is added to stays within 64 bits, but not one that is multiplied.
        own = {name: dim.nearest(_LARGE) for name, dim in b.sizes.dims.items() if name not in loop.outer_dims}
        if abs(evaluate(size, b.usual_point() | own)) > 1.5 * _LARGE:
            raise Differs
        self._slot.result = b.tensor(size, torch.int64)

    def final(self, loop: Loop) -> Any:
        return loop.tracer.number(item(loop.tracer.b, self._slot.final))


@dataclasses.dataclass
class _Float(Carried):
    start: Any

    def load(self, loop: Loop) -> Any:
        start = functools.partial(stored_float, loop.tracer, self.start)
        like = start()
        self._slot = loop.slot(start, like.dtype, like.shape)
        return loaded_float(loop.tracer, self._slot.parameter)

    def store(self, loop: Loop, new: Any) -> None:
        if not is_float(new):
            raise Differs
        self._slot.result = stored_float(loop.tracer, new)

    def final(self, loop: Loop) -> Any:
        return loaded_float(loop.tracer, self._slot.final)


@dataclasses.dataclass
class _Tensor(Carried):
    start: Any
    shape: Shape
    growth: Sequence[Size]  # in each round
    is_dense: bool
    is_written: bool  # in place, before a round replaces it

    def _shape_after(self, rounds: Size) -> list[Size]:
        return [size + step * rounds for size, step in zip(self.shape, self.growth, strict=True)]

    def load(self, loop: Loop) -> Any:
        tracer = loop.tracer
        self._slot = loop.slot(
            lambda: tracer.read(self.start), self.start.dtype, self._shape_after(loop.done)
        )
        self._loaded = loop.wrap(self._slot.parameter, self.start, self.is_dense)
        loop.first_tensors.append(self.start)
        if not self.is_written:  # it may share memory with anything that a round leaves
            tracer.memory.maybe_shared[self._loaded.content.ref] = loop.site
        return self._loaded

    def store(self, loop: Loop, new: Any) -> None:
        self._new = new = loop.hand_on(new, self.start.dtype)
        loop.confirm(new.content.step.shape, shape := self._shape_after(loop.done + 1))
        if self.is_dense and not new.content.step.is_dense:
            raise Differs
        self._slot.result = loop.tracer.b.apply("reshape", [loop.tracer.read(new)], shape=tuple(shape))
        if self.is_written:
            loop.private.append(new.content.ref)
            loop.overwritten.append(self._loaded.content.ref)

    def final(self, loop: Loop) -> Any:
        value = fit(loop.tracer.b, self._slot.final, self._shape_after(loop.count))
        loop.outputs.append(([self._new], result := loop.wrap(value, self.start, self.is_dense)))
        return result


@dataclasses.dataclass
class Memory(Carried):
    """Memory from before the loop, which its rounds write."""

    ref: Ref

    def load(self, loop: Loop) -> Any:
        start = self.ref.read()
        self._slot = loop.slot(lambda: start, start.dtype, start.shape)
        self.ref.write(self._slot.parameter)

    def store(self, loop: Loop, new: Any = None) -> None:
        self._slot.result = self.ref.read()
        loop.confirm(self._slot.result.shape, self._slot.parameter.shape)

    def final(self, loop: Loop) -> Any:
        self.ref.write(self._slot.final)
