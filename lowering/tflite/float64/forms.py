"""The forms in which other types can hold a float64 tensor.

A form is a function that gives a tuple of tensors for a value, or None if it cannot hold that value. It is
asked only about constants and the results of arithmetic: `Forms.get` takes it through the ops that move data.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from lowering.ir import FLOAT32, FLOAT64, Builder, Graph, Op, Tensor, Trait, Unsupported, dtypes
from lowering.passes.rewriter import Rewriter
from lowering.tflite.ir import folding
from lowering.tflite.legalize.legalizer import Legalizer
from lowering.tflite.profiles import Profile
from shape_inference import is_static

Parts: TypeAlias = Sequence[Tensor]
Form: TypeAlias = Callable[..., Parts | None]  # of the `Forms`, a value and any options

_DEEPEST = 100  # ops in a chain, so that Python's stack holds them
_LARGEST_WHOLE = 2**24  # up to which float32 holds every integer


def moves_data(op: Op) -> bool:
    if op.name == "scatter":
        return bool(op.attributes["combiner"] == "set")
    return op.has(Trait.COPIES) and op.has(Trait.LINEAR)


class Forms:
    """Builds the forms of the float64 values in `b`, when they are first asked for."""

    def __init__(self, b: Builder, profile: Profile) -> None:
        self.b = b
        self.exact: set[Tensor] = set()  # the values whose last bit something magnifies
        self.emulated = 0  # how many ops
        self._known: dict[tuple[Any, ...], Parts | None] = {}
        self._depth = 0
        self._folder = Legalizer(b.sizes.copy(), profile, narrow=False, keep_nan=True)
        self._varying: set[Tensor] = set()  # values that depend on an input or a size
        self._bounds: dict[Tensor, float] = {}

    def get(self, form: Form, x: Tensor, *options: Any) -> Parts | None:
        key = form, x, self.b.graph, *options
        if key not in self._known and self._depth < _DEEPEST:
            outer, self._depth = self.b.location, self._depth + 1
            self.b.location = x.op.location if x.op else outer
            self._known[key] = self._built(form, x, options)
            self.b.location, self._depth = outer, self._depth - 1
        return self._known.get(key)

    def of_all(self, form: Form, values: Sequence[Tensor], *options: Any) -> list[Parts] | None:
        """Return the form of each value, or None unless all have it."""
        found = []
        for x in values:
            if (parts := self.get(form, x, *options)) is None:
                return None
            found.append(parts)
        return found

    def _built(self, form: Form, x: Tensor, options: Sequence[Any]) -> Parts | None:
        op = x.op
        if op is not None and op.name == "if":
            return self._through_branches(form, op, op.results.index(x), options)
        if op is None or not moves_data(op):
            return form(self, x, *options)
        data = [each for each in op.operands if each.element == FLOAT64]
        found = self.of_all(form, data, *options)
        if found is None or len(set(map(len, found))) > 1:
            return None
        moved = []
        for column in zip(*found, strict=True):
            parts = dict(zip(data, column, strict=True))
            moved.append(
                self.b.apply(op.name, [parts.get(each, each) for each in op.operands], **op.attributes)
            )
        return moved

    def _through_branches(self, form: Form, op: Op, place: int, options: Sequence[Any]) -> Parts | None:
        def branch(region: Graph) -> Callable[[], Parts]:
            def build() -> Parts:
                if (parts := self.get(form, again(self.b, region, [place])[0], *options)) is None:
                    raise Unsupported("a branch has no such form")
                return parts

            return build

        try:
            return self.b.cond(op.operands[0], *map(branch, op.regions))
        except (Unsupported, ValueError):  # the latter if they have different numbers of parts
            return None

    # What is known of a value

    def folded(self, x: Tensor) -> np.ndarray | None:
        """Return the array of a value that depends on constants alone, if it is worth storing."""
        views = self._folder.views
        pending = [x]
        ops: dict[Op, None] = {}
        while pending:
            if (value := pending[-1]) in views or value.op in ops:
                pending.pop()
            elif (op := value.op) is None or value in self._varying or not _may_fold(op):
                self._varying.update(pending)
                return None
            elif missing := [each for each in op.operands if each not in views and each.op not in ops]:
                pending.append(missing[0])
            else:
                ops[op] = None
        try:
            constant = self._folder.dense(self._folder.inline(Graph([], list(ops), [x]), [])[0])
        except Unsupported:
            return None
        return folding.contents(constant).reshape(x.shape) if constant.constant else None

    def bound(self, x: Tensor) -> float:
        """Return a number that no element's absolute value exceeds."""
        if x not in self._bounds:
            self._bounds[x] = math.inf if self._depth >= _DEEPEST else self._deeper_bound(x)
        return self._bounds[x]

    def _deeper_bound(self, x: Tensor) -> float:
        self._depth += 1
        bound = self._bound_by_op(x)
        self._depth -= 1
        if dtypes.is_integer(x.element):
            info = np.iinfo(x.element)
            return bound if bound <= info.max and info.min else float(max(info.max, -info.min))
        return 1 if x.element == dtypes.BOOL else bound

    def _bound_by_op(self, x: Tensor) -> float:
        if (op := x.op) is None:
            return math.inf
        if op.name in ("iota", "size"):
            size = op.sizes[0][0]
            ends = self.b.sizes.lower_bound(size), self.b.sizes.upper_bound(size)
            return max(math.inf if end is None else abs(end) for end in ends)
        if moves_data(op) or op.name in ("convert", "negate", "abs"):
            data = [each for each in op.operands if each.element == x.element or op.name == "convert"]
            return max(map(self.bound, data))
        if (array := self.folded(x)) is not None:
            return (
                float(np.abs(array.astype(FLOAT64)).max(initial=0)) if np.isfinite(array).all() else math.inf
            )
        if op.name in ("add", "subtract"):
            return sum(map(self.bound, op.operands))
        if op.name == "multiply" and math.inf not in (bounds := list(map(self.bound, op.operands))):
            return math.prod(bounds)
        return math.inf


def _may_fold(op: Op) -> bool:
    is_fixed = all(is_static(*sizes) for sizes in (*op.sizes, *(x.shape for x in op.results)))
    return is_fixed and op.name not in ("if", "while")


def again(b: Builder, region: Graph, places: Collection[int]) -> list[Tensor]:
    """Build a branch anew in the current region, and return some of its results."""
    rewriter = Rewriter(b)
    rewriter.values = {x: x for x in region.captured()}
    results = rewriter.inline(region, [])
    return [results[place] for place in places]


def single(forms: Forms, x: Tensor) -> Parts | None:
    """A float32 with the very same value."""
    if op := x.made_by("convert"):
        (source,) = op.operands
        if source.is_float or forms.bound(source) <= _LARGEST_WHOLE:
            return [forms.b.convert(source, FLOAT32)]
    if (array := forms.folded(x)) is not None:
        narrow = dtypes.to_array(array, FLOAT32)
        return [forms.b.constant(narrow)] if np.array_equal(narrow, array, equal_nan=True) else None
    if (op := x.made_by("negate", "abs", "maximum", "minimum")) and (
        found := forms.of_all(single, op.operands)
    ):
        return [forms.b.elementwise(op.name, *(parts[0] for parts in found))]
    return None
