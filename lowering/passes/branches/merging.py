"""Merging the graphs of the two sides of a branch into one.

Ops that pair up are kept once, and choose between operands and sizes where those differ. The others run on
their own side only, unless they are proved to give the other side's values too, as a pad by 0 does.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lowering.ir import Builder, Graph, Location, Op, Tensor, Trait, dtypes, inputs_of, splat_value
from lowering.library.resampling import is_resize, resize_like
from lowering.library.softfloat import PYTHON_FLOAT
from lowering.passes.branches.alignment import aligned, constant_key
from lowering.passes.branches.guarded import ALWAYS, NEVER, Guarded
from lowering.passes.branches.trials import Specialiser
from shape_inference import (
    Condition,
    DimRange,
    Shape,
    Size,
    SizeEnv,
    any_of,
    canonical,
    eq,
    is_static,
    maximum,
    minimum,
    names_in,
    negate,
    substitute,
    symbol,
)
from shape_inference.choices import Fork, as_bounds
from shape_inference.conditions import map_sizes
from shape_inference.regions import Region, Specialised

Pair = tuple[Op | None, Op | None]


def merge(
    if_true: Guarded, if_false: Guarded, test: Condition, shared: int, context: Sequence[Condition]
) -> Guarded:
    """Return a graph that computes `if_true` where `test` holds, and `if_false` elsewhere.

    Both graphs start with the same `shared` ops. `context` holds wherever the branch is reached.
    """
    return _Merger((if_true, if_false), shared).run(test, context)


class _Merger:
    def __init__(self, sides: tuple[Guarded, Guarded], shared: int) -> None:
        self.sides = sides
        first, second = (side.graph for side in sides)
        self.ops = first.ops[:shared]
        self.values = dict(zip(second.parameters, first.parameters, strict=True))  # old to new, if changed
        for kept, twin in zip(self.ops, second.ops, strict=False):
            self.values.update(zip(twin.results, kept.results, strict=True))
        tails = [side.needed(side.graph.ops[shared:]) for side in sides]
        computed = ([op for op in tail if op.name != "constant"] for tail in tails)
        self.pairs: list[Pair] = list(aligned([first, second], shared, *computed))
        self._share([op for tail in tails for op in tail if op.name == "constant"])
        self.names: dict[str, Size] = {}  # of the second side's sizes that depend on values
        when = {op: sides[0].when[op] for op in self.ops if op in sides[0].when}
        self.result = Guarded(Graph(first.parameters, self.ops), self._dims(), when, is_merged=True)
        self.owners: dict[Op, int] = {}  # the side of each new op that has no partner
        self.unconditional: set[Op] = set()  # those of them that always run on that side
        self._chosen: dict[tuple[Tensor, Tensor], Tensor] = {}
        self._bodies: dict[tuple[Graph | None, ...], Graph] = {}

    def _share(self, constants: Sequence[Op]) -> None:
        """Add the constants of both sides, and keep equal ones only once."""
        kept: dict[object, Op] = {}
        for op in constants:
            key = constant_key(op)
            if key in kept and kept[key] is not op:
                self.values[op.results[0]] = kept[key].results[0]
            else:
                kept[key] = op
                self.ops.append(op)

    def _dims(self) -> dict[str, DimRange]:
        """Return the Dims of the merged graph, and note in `self.names` what the second side's become."""
        first, second = (side.dims for side in self.sides)
        names = [name for name, dim in first.items() if not dim.value_dependent]
        names += [op.attributes["name"] for op in self.ops if op.name == "bind_size"]
        dims = {name: _widened(first[name], second[name]) for name in names}
        for pair in self.pairs:
            if not any(op and op.name == "bind_size" for op in pair):
                continue
            sides = zip(pair, self.sides, strict=True)
            own, other = (op and side.dims[op.attributes["name"]] for op, side in sides)
            if other:
                name = own.name if own else SizeEnv({**first, **dims}.values()).fresh_name("count")
                self.names[other.name] = symbol(name)
                limit = None if other.limit is None else substitute(other.limit, self.names)
                other = dataclasses.replace(other, name=name, limit=limit)
            dim = _widened(own, other) if own and other else _including_zero(own or other)  # type: ignore[arg-type]
            dims[dim.name] = dim
        return dims

    def _zeros_where_unbound(self, test: Condition) -> Iterator[Condition]:
        """Yield what is known of each size that only one side binds: on the other it is 0."""
        for first, second in self.pairs:
            if first and not second and first.name == "bind_size":
                size = symbol(first.attributes["name"])
                is_bound = test
            elif second and not first and second.name == "bind_size":
                size = self.names[second.attributes["name"]]
                is_bound = negate(test)
            else:
                continue
            yield any_of(is_bound, eq(size, 0))

    def run(self, test: Condition, context: Sequence[Condition]) -> Guarded:
        facts = [*context, *self._zeros_where_unbound(test)]
        region = Region(SizeEnv(self.result.dims.values()), facts)
        self.fork = Fork(region, as_bounds(region, test))
        self.either = functools.cache(self.fork.condition)
        known = [*self.result.graph.parameters, *(x for op in self.ops for x in op.results)]
        self.known = list(dict.fromkeys(n for x in known for n in x.shape if not isinstance(n, int)))
        for pair in self.pairs:
            sides = zip(pair, self.sides, strict=True)
            conditions = [NEVER if op is None else side.condition_of(op) for op, side in sides]
            when = self.either(conditions[0], self._renamed(conditions[1]))
            if None not in pair:
                self._add(self._joined(pair, self._operand), when)
                continue
            side = 1 if pair[0] is None else 0
            add = functools.partial(self._add, when=when, side=side, always=conditions[side] == ALWAYS)
            is_choice = any(op and op.name == "choose" for op in pair)
            operand = self._operand if is_choice else functools.partial(self._with_fixed_sizes, add)
            op = self._joined(pair, operand)
            add(op)
            if op.name == "check":  # it needs no guard if it always holds on the other side
                self._serves_both_sides(side, op.operands[0], None, op)
        results = zip(*(side.graph.results for side in self.sides), strict=True)
        self.result.graph.results = [self._operand(*pair) for pair in results]
        self.result.numbers = self._shape(*(side.numbers for side in self.sides))
        return self.result

    def _add(self, op: Op, when: Condition, *, side: int | None = None, always: bool = False) -> None:
        self.ops.append(op)
        if when != ALWAYS:
            self.result.when[op] = when
        if side is not None:
            self.owners[op] = side
            if always:
                self.unconditional.add(op)

    # Sizes and conditions, from one side or both

    def _renamed(self, condition: Condition) -> Condition:
        return map_sizes(condition, lambda size: substitute(size, self.names)) if self.names else condition

    def _size(self, first: Size | None, second: Size | None) -> Size:
        """Return a size that equals each side's own on that side. A lone op has None for the other."""
        if second is None:
            return first
        second = substitute(second, self.names)
        if first is None:
            return second
        return self.fork.size(first, second, self.known)

    def _shape(self, *shapes: Sequence[Size] | None) -> tuple[Size, ...]:
        rank = max(len(shape or ()) for shape in shapes)
        return tuple(map(self._size, *([None] * rank if shape is None else shape for shape in shapes)))

    # Ops

    def _joined(self, pair: Pair, value: Callable[..., Tensor]) -> Op:
        """Return the merged op for a pair, or for a lone op. `value` gives its merged operands."""
        like = pair[0] or pair[1]
        assert like is not None

        def both(read: Callable[[Op], object]) -> list:
            return [op and read(op) for op in pair]

        attributes = dict(like.attributes)
        for key in like.definition.sizes:
            sizes: list[Any] = [op and op.attributes[key] for op in pair]
            if like.name == "slice" and key == "limit" and None not in pair:
                attributes[key] = self._limits(attributes["start"], *pair)  # type: ignore[arg-type]
            else:
                attributes[key] = self._size(*sizes) if key == "size" else self._shape(*sizes)
        if like.name == "choose":
            first, second = both(lambda op: op.attributes["test"])
            second = second and self._renamed(second)
            if first and second:
                attributes["test"] = self.either(first, second)
            else:
                attributes["test"] = first or second
        elif like.name == "bind_size" and pair[0] is None:
            attributes["name"] = self.names[attributes["name"]].name  # type: ignore[union-attr]
        operands = tuple(value(*each) for each in _zipped(both(lambda op: op.operands)))
        bodies = _zipped(both(lambda op: op.regions))
        if None not in pair and is_resize(like):
            regions = self._resize_body(like, operands[0], self._shape(*both(lambda op: op.results[0].shape)))
        else:
            regions = tuple(self._region(graphs, value, closed=like.name == "composite") for graphs in bodies)
        op = Op(like.name, operands, attributes, like.location, regions)
        op.results = tuple(self._new_tensor(olds, op) for olds in _zipped(both(lambda op: op.results)))
        return op

    def _limits(self, starts: Shape, *slices: Op) -> Shape:
        """Return where two merged slices end. An axis keeps a fixed length that both sides give it."""
        limits = []
        for axis, start in enumerate(starts):
            ends = [op.attributes["limit"][axis] for op in slices]
            lengths = {
                canonical(op.attributes["limit"][axis] - op.attributes["start"][axis]) for op in slices
            }
            is_fixed = len(lengths) == 1 and is_static(*lengths)
            limits.append(canonical(start + lengths.pop()) if is_fixed else self._size(*ends))
        return tuple(limits)

    def _resize_body(self, like: Op, x: Tensor, shape: Shape) -> tuple[Graph, ...]:
        """Decompose a resize at the merged sizes, which gives far shorter ones than merging the bodies."""
        b = Builder(self.fork.region.sizes)
        made = resize_like(b, like, b.parameter(x.element, x.shape), shape[2:]).op
        assert made is not None
        return made.regions

    def _new_tensor(self, olds: Sequence[Tensor | None], op: Op | None) -> Tensor:
        present = [x for x in olds if x is not None]
        shape = self._shape(*(None if x is None else x.shape for x in olds))
        new = Tensor(present[0].element, shape, present[0].builder, op)
        self.values.update(dict.fromkeys(present, new))
        return new

    def _region(self, graphs: Sequence[Graph | None], value: Callable[..., Tensor], *, closed: bool) -> Graph:
        """Return the merged region. A `closed` one reads no outer value, so it is merged only once."""
        if closed and tuple(graphs) in self._bodies:
            return self._bodies[tuple(graphs)]
        region = Graph()
        self._bodies[tuple(graphs)] = region
        parameters, ops, results = (
            _zipped([g and getattr(g, part) for g in graphs]) for part in ("parameters", "ops", "results")
        )
        region.parameters = [self._new_tensor(olds, None) for olds in parameters]
        region.ops = [self._joined(pair, value) for pair in ops]
        region.results = [value(*olds) for olds in results]
        return region

    def _operand(self, *olds: Tensor | None) -> Tensor:
        """Return the merged value of each side's operand, which is a `choose` if they differ."""
        present = [self.values.get(x, x) for x in olds if x is not None]
        first = present[0]
        second = present[-1]
        if first is second:
            return first
        if (first, second) not in self._chosen:
            self._chosen[first, second] = self._choice(first, second)
        return self._chosen[first, second]

    def _with_fixed_sizes(self, add: Callable[[Op], None], *olds: Tensor | None) -> Tensor:
        """Return the merged operand of a lone op, cropped or padded to the fixed sizes that it had.

        They must stay fixed, since only a fixed 1 broadcasts.
        """
        x = self._operand(*olds)
        region = self.fork.region
        (old,) = (each for each in olds if each is not None)
        sizes = zip(x.shape, old.shape, strict=True)
        shape = tuple(own if isinstance(own, int) else now for now, own in sizes)
        if shape == x.shape:
            return x
        pairs = zip(x.shape, shape, strict=True)
        kept = tuple(region.sizes.simplify(minimum(now, own)) for now, own in pairs)
        zeros = (0,) * x.rank
        location = x.op.location if x.op else Location()
        high = tuple(canonical(own - size) for own, size in zip(shape, kept, strict=True))

        def made(name: str, operands: Sequence[Tensor], shape: Shape, /, **attributes: Any) -> Op:
            op = Op(name, tuple(operands), attributes, location)
            op.results = (Tensor(x.element, shape, x.builder, op),)
            return op

        op = made("slice", [x], kept, start=zeros, limit=kept, stride=(1,) * x.rank)
        add(op)
        if any(size != 0 for size in high):
            fill = made("constant", [], (), value=dtypes.to_array(0, x.element), name="")
            self.ops.append(fill)
            op = made("pad", [*op.results, *fill.results], shape, low=zeros, high=high, interior=zeros)
            add(op)
        return op.results[0]

    def _choice(self, first: Tensor, second: Tensor) -> Tensor:
        if self._serves_both_sides(0, first, second):
            return first
        if self._serves_both_sides(1, second, first):
            return second
        location = next((x.op.location for x in (first, second) if x.op), None) or self.ops[-1].location
        op = Op("choose", (first, second), {"test": self.fork.test}, location)
        pairs = zip(first.shape, second.shape, strict=True)
        shape = tuple(self.fork.size(*pair, self.known) for pair in pairs)
        op.results = (Tensor(first.element, shape, first.builder, op),)
        self.ops.append(op)
        return op.results[0]

    # Dropping a branch

    def _serves_both_sides(self, side: int, general: Tensor, special: Tensor | None, *readers: Op) -> bool:
        """Return True, and drop the guards, if the ops of `side` give the other side's value at its sizes.

        Their result is `general`. The other side's value is `special`, or True if that is None.
        """
        ops = self._ops_behind([general] if special is None else [general, special])
        promoted = [op for op in self._ops_behind([general]) if op in self.owners] + list(readers)
        # An emulated float takes long to build again, and nothing in it folds.
        if any(op.kind in ("choose", PYTHON_FLOAT) for op in ops):
            return False
        if not self.unconditional.issuperset(promoted):
            return False
        if any(map(self._relies_on_a_count, promoted)):
            return False
        if any(x.op in self.result.when and x.op not in self.owners for op in ops for x in inputs_of(op)):
            return False
        if general.op in self.result.when and general.op not in self.owners:
            return False
        region = self.fork.sides[1 - side]
        trial = Specialiser(Specialised(region, self.fork.points[1 - side]))
        for op in ops:
            trial.add(op, inputs_of(op))
        value = trial.value(general)
        same = splat_value(value) == 1 if special is None else value is trial.value(special)
        if not same or not all(map(region.proves, trial.constraints)):
            return False
        for op in promoted:
            self.result.when.pop(op, None)
        return True

    def _relies_on_a_count(self, op: Op) -> bool:
        """Whether `op` is told how many elements it will find. Off its own side, that number is wrong."""
        given, made = (names_in(*(n for x in xs for n in x.shape)) for xs in (op.operands, op.results))
        if op.name != "composite" or is_resize(op):
            return False
        return self.fork.region.sizes.depends_on_values(made - given)

    def _ops_behind(self, values: Sequence[Tensor]) -> list[Op]:
        """Return the lone ops that `values` depend on, and the shared ones that fold into those."""
        found: set[Op] = set()
        pending = list(values)
        while pending:
            op = pending.pop().op
            if op and op not in found and (op in self.owners or op.has(Trait.FOLDS)):
                found.add(op)
                pending += inputs_of(op)
        return [op for op in self.ops if op in found]


def _zipped(lists: Sequence[Any]) -> list[tuple]:
    """Zip the lists of the two sides, with None for a side that is missing."""
    count = max(len(each or ()) for each in lists)
    return list(zip(*([None] * count if each is None else each for each in lists), strict=True))


def _widened(first: DimRange, second: DimRange) -> DimRange:
    def outer(pick: Callable, a: Size | None, b: Size | None) -> Size | None:
        return None if a is None or b is None else pick(a, b)

    low = outer(min, first.min, second.min)
    high = outer(max, first.max, second.max)
    return dataclasses.replace(first, min=low, max=high, limit=outer(maximum, first.limit, second.limit))


def _including_zero(dim: DimRange) -> DimRange:
    """Return `dim` with 0 in its range, which is its value in a call that skips the branch that binds it."""
    return _widened(dim, DimRange(dim.name, 0, 0, limit=0))
