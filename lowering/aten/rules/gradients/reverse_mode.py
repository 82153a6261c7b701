"""The gradient of a function, found by running its lowering backwards.

At a kink it is a subgradient that may not be PyTorch's, so each use is compared with eager first.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from lowering.aten.rules.gradients.derivatives import add_gradient
from lowering.ir import Builder, Graph, Op, Tensor, Unsupported, inputs_of, splat_value
from lowering.ir.elements import size_in
from lowering.library.scans import counted_loop
from lowering.passes.rewriter import Rewriter
from shape_inference import Size

Gradients = Sequence[Tensor | None]  # None stands for zeros
_STEPWISE = ("floor", "ceil", "round_nearest_even", "sign")


@dataclass(frozen=True)
class Tape:
    """The ops that lead from some inputs to some outputs. Each input is a `Builder.boundary`."""

    inputs: Sequence[Tensor]
    ops: Sequence[Op]
    outputs: Sequence[Tensor]

    def gradients(self, b: Builder, grads: Gradients, so_far: Gradients = ()) -> list[Tensor | None]:
        """Return those at the inputs, added to `so_far`, given `grads` at the outputs."""
        varying, steps = set(self.inputs), []
        for op in self.ops:
            if op.name not in _STEPWISE and not varying.isdisjoint(inputs_of(op)):
                varying.update(x for x in op.results if x.is_float or x.is_complex)
                steps.append(op)
        found = {x: grad for x, grad in zip(self.inputs, so_far, strict=False) if grad is not None}
        _add_all(found, self.outputs, grads)
        for op in reversed(steps):
            given = [found.get(x) if x in varying else None for x in op.results]
            if all(grad is None for grad in given):
                continue
            sources = [x for x in dict.fromkeys(inputs_of(op)) if x in varying]
            if op.name == "composite":
                _add_all(found, sources, _through_composite(b, op, sources, given))
            elif op.name == "while":
                _add_all(found, *_Loop(b, op, varying).gradients(given))
            elif op.regions or len(op.results) > 1:
                raise Unsupported(f"its forward pass uses {op.name}, which has no gradient here")
            else:
                for position in (i for i, x in enumerate(op.operands) if x in varying):
                    x = op.operands[position]
                    found[x] = add_gradient(b, op, position, found[op.results[0]], found.get(x))
        return [found.get(x) for x in self.inputs]


def _add_all(found: dict[Tensor, Tensor], values: Sequence[Tensor], grads: Gradients) -> None:
    for x, grad in zip(values, grads, strict=True):
        if grad is not None:
            found[x] = found[x] + grad if x in found else grad


def or_zeros(b: Builder, grads: Gradients, like: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(grads, like, strict=True)
    return [b.full(x.shape, 0, x.element) if grad is None else grad for grad, x in pairs]


def record(b: Builder, forward: Callable[..., Sequence[Tensor]], values: Sequence[Tensor]) -> Tape:
    inputs = list(map(b.boundary, values))
    start = len(b.graph.ops)
    outputs = forward(*inputs)
    return Tape(inputs, b.graph.ops[start:], outputs)


def gradients_of(
    b: Builder, forward: Callable[..., Tensor], values: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    """Return the gradient at each of `values`, given `grad` at `forward(*values)`."""
    tape = record(b, lambda *inputs: [forward(*inputs)], values)
    return or_zeros(b, tape.gradients(b, [b.reshape(grad, tape.outputs[0].shape)]), values)


def pull_back(b: Builder, forward: Callable[[Tensor], Tensor], shape: Sequence[Size], grad: Tensor) -> Tensor:
    """The same for a linear `forward`, of whose argument only the `shape` matters."""
    return gradients_of(b, forward, [b.full(shape, 0, grad.element)], grad)[0]


def _through_composite(b: Builder, op: Op, sources: Sequence[Tensor], grads: Gradients) -> Gradients:
    def decomposed(*inputs: Tensor) -> list[Tensor]:
        replaced = dict(zip(sources, inputs, strict=True))
        return Rewriter(b).decompose(op, *(replaced.get(x, x) for x in op.operands))

    return record(b, decomposed, sources).gradients(b, grads)


class _Loop:
    """A `counted_loop` runs again, keeping what each round's gradient needs, and then runs backwards."""

    def __init__(self, b: Builder, op: Op, varying: Collection[Tensor]) -> None:
        self._b, self._op, self._step = b, op, op.regions[1]
        self._rounds = _rounds_of(b, op)
        self._floats = [place for place, x in enumerate(op.operands) if x.is_float]
        self._outer = [x for x in self._step.captured() if x in varying]

    def gradients(self, grads: Gradients) -> tuple[list[Tensor], Gradients]:
        """Return the floats that the loop carries or reads, and the gradient at each."""
        b, operands = self._b, self._op.operands
        sources = [*(operands[place] for place in self._floats), *self._outer]
        last = or_zeros(b, [*(grads[place] for place in self._floats), *[None] * len(self._outer)], sources)
        trial = b.region(
            [*operands, *last], lambda *x: self._round_back(x[: len(operands)], x[len(operands) :])
        )
        histories = self._histories(_places_read(trial) & set(range(1, len(operands))))

        def step(done: Tensor, *slopes: Tensor) -> list[Tensor]:
            number = -done + (self._rounds - 1)
            kept = {place: b.take(history, number, 0) for place, history in histories.items()}
            return self._round_back(self._carried({0: number, **kept}), slopes)

        return sources, counted_loop(b, self._rounds, last, step)

    def _carried(self, known: dict[int, Tensor]) -> list[Tensor]:
        """The others are not read, so their first values do."""
        return [known.get(place, x) for place, x in enumerate(self._op.operands)]

    def _round(self, carried: Sequence[Tensor], outer: Sequence[Tensor]) -> list[Tensor]:
        rewriter = Rewriter(self._b)
        rewriter.values = {x: x for x in self._step.captured()} | dict(zip(self._outer, outer, strict=True))
        return rewriter.inline(self._step, carried)

    def _round_back(self, carried: Sequence[Tensor], slopes: Sequence[Tensor]) -> list[Tensor]:
        """`slopes` has the gradients at the floats that this round gives, then the outer values' so far."""
        count = len(self._floats)

        def forward(*inputs: Tensor) -> list[Tensor]:
            own = dict(zip(self._floats, inputs, strict=False))
            results = self._round([own.get(place, x) for place, x in enumerate(carried)], inputs[count:])
            return [results[place] for place in self._floats]

        tape = record(self._b, forward, [*(carried[place] for place in self._floats), *self._outer])
        grads = tape.gradients(self._b, slopes[:count], [*[None] * count, *slopes[count:]])
        return or_zeros(self._b, grads, slopes)

    def _histories(self, wanted: set[int]) -> dict[int, Tensor]:
        """Return what the loop carries at these places before each round, stacked."""
        b, operands, step = self._b, self._op.operands, self._step
        live: set[int] = set()
        needed = wanted
        while needed != live:
            live = needed
            part = Graph(step.parameters, step.ops, [step.results[place] for place in live])
            part.prune()
            needed = live | _places_read(part) - {0}
        places, stacked = sorted(live), sorted(wanted)

        def keeping(number: Tensor, *values: Tensor) -> list[Tensor]:
            known = dict(zip(places, values, strict=False))
            results = self._round(self._carried({0: number, **known}), self._outer)
            histories = [
                b.update_slice(history, b.unsqueeze(known[place], 0), [number, *[0] * known[place].rank])
                for place, history in zip(stacked, values[len(places) :], strict=True)
            ]
            return [*(results[place] for place in places), *histories]

        empty = [
            b.full([self._rounds, *operands[place].shape], 0, operands[place].element) for place in stacked
        ]
        results = counted_loop(b, self._rounds, [*(operands[place] for place in places), *empty], keeping)
        return dict(zip(stacked, results[len(places) :], strict=True))


def _places_read(graph: Graph) -> set[int]:
    read = {*graph.users(), *graph.results}
    return {place for place, x in enumerate(graph.parameters) if x in read}


def _rounds_of(b: Builder, loop: Op) -> Size:
    test, step = loop.regions
    compare, add = test.results[0].made_by("compare"), step.results[0].made_by("add")
    if (
        compare
        and add
        and (compare.attributes["direction"], compare.operands[0]) == ("LT", test.parameters[0])
    ):
        counts_up = add.operands[0] is step.parameters[0] and splat_value(add.operands[1]) == 1
        rounds = size_in(b.sizes, compare.operands[1])
        if counts_up and splat_value(loop.operands[0]) == 0 and rounds is not None:
            return rounds
    raise Unsupported("its forward pass loops for a number of rounds that depends on values")
