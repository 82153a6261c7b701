"""Many operations as one loop over a table of steps.

Spelt out, each takes hundreds of ops, and XLA's time to compile a chain of them grows with its square.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lowering.ir import INT32, Tensor
from lowering.library.softfloat import arithmetic
from lowering.library.softfloat.arithmetic import Double


class Step(NamedTuple):
    """Its operands are places in a vector that holds the inputs, and then the result of each step."""

    operation: Callable[..., Double]
    operands: Sequence[int]


def concatenate(numbers: Sequence[Double]) -> Double:
    """One vector of these scalars and vectors."""
    b = numbers[0].builder
    columns = zip(*numbers, strict=True)
    return Double(*(b.concatenate([b.reshape(x, [x.numel]) for x in column], 0) for column in columns))


def element(vector: Double, place: Tensor | int) -> Double:
    b = vector.builder
    return Double(*(b.take(part, b.tensor(place, INT32), 0) for part in vector))


def run(inputs: Double, steps: Sequence[Step]) -> Double:
    """The vector of `inputs`, followed by the results of the steps."""
    b = inputs.builder
    arities = {step.operation: len(step.operands) for step in steps}
    table = [[list(arities).index(step.operation), step.operands[0], step.operands[-1]] for step in steps]

    def advance(count: Tensor, *parts: Tensor) -> list[Tensor]:
        code, *places = (b.take(b.constant(column, INT32), count, 0) for column in zip(*table, strict=True))
        operands = [element(Double(*parts), place) for place in places]
        result, *others = (operation(*operands[:arity]) for operation, arity in arities.items())
        for number, other in enumerate(others, 1):
            result = arithmetic.select(b.eq(code, number), other, result)
        place = count + inputs.significand.numel
        pairs = zip(parts, result, strict=True)
        return [count + 1, *(b.update_slice(part, b.unsqueeze(new, 0), [place]) for part, new in pairs)]

    room = Double(*(b.broadcast(part, [len(steps)]) for part in arithmetic.constant(b, 0)))
    start = [b.constant(0, INT32), *concatenate([inputs, room])]
    _, *parts = b.while_loop(start, lambda count, *_: count < len(steps), advance)
    return Double(*parts)
