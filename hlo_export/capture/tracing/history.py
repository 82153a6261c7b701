"""How each tensor came about, so that PyTorch can be asked later what the graph does not tell.

That is the value of a tensor that depends on no input, and how a tensor lies in memory. The layout decides
whether `reshape` and `contiguous` copy, and it changes with the sizes.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from hlo_export.capture.tracing.fakes import Fakes, concrete
from hlo_export.capture.tracing.path import Path
from hlo_export.capture.tracing.signals import CannotJoin
from lowering.aten import schemas
from lowering.aten.internals import OpOverload, outside_modes, storage_id
from lowering.aten.refs import leaves_of, map_leaves
from lowering.ir import RuntimeScalar, Tensor
from shape_inference import Condition, Shape, Size, all_of, any_of, eq, evaluate, le, product
from shape_inference.regions import outcomes_at

_serials = itertools.count()
_DENSE_FORMATS = (None, torch.contiguous_format, torch.preserve_format)
_ALWAYS_DENSE = frozenset(
    "linear matmul mm bmm addmm embedding layer_norm softmax log_softmax arange zeros ones full new_zeros "
    "new_ones new_full contiguous repeat index_select gather stack native_layer_norm _softmax "
    "_log_softmax".split()
)
_KEEP_DENSE = frozenset(
    "view reshape flatten unflatten squeeze unsqueeze view_as reshape_as detach alias clone to _to_copy cat "
    "conv1d conv2d conv3d batch_norm group_norm dropout max_pool2d avg_pool2d pad sum mean zeros_like "
    "_unsafe_view convolution native_batch_norm native_group_norm max_pool2d_with_indices".split()
)


@dataclass(eq=False)
class Step:
    """One result of an op, whose tensor arguments are steps too. An input or a weight has no op."""

    dtype: torch.dtype
    shape: Shape
    op: OpOverload | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    position: int = 0
    order: Sequence[int] | None = None  # without an op, the axes from the outermost in memory
    joined_by: Hashable = None  # the scope whose paths give it different layouts
    serial: int = field(default_factory=lambda: next(_serials))
    is_dense: bool = field(init=False)  # true only if it is contiguous at every size

    def __post_init__(self) -> None:
        if self.op is None:
            self.is_dense = self.joined_by is None and list(self.order or ()) == sorted(self.order or ())
        elif self.arguments.get("memory_format") not in _DENSE_FORMATS:
            self.is_dense = False
        elif (name := self.op.overloadpacket.__name__) in _KEEP_DENSE or torch.Tag.pointwise in self.op.tags:
            self.is_dense = all(each.is_dense for each in self.sources)
        else:
            self.is_dense = name in _ALWAYS_DENSE

    @property
    def count(self) -> Size:
        return product(self.shape)

    @property
    def sources(self) -> list["Step"]:
        return [x for x in leaves_of(self.arguments) if isinstance(x, Step)]


def memory_order(x: torch.Tensor) -> list[int] | None:
    strides = x.stride()
    return None if x.is_contiguous() else sorted(range(x.ndim), key=lambda axis: -strides[axis])


class History:
    def __init__(self, b: Path, fakes: Fakes) -> None:
        self._b, self._fakes = b, fakes
        self._replays: dict[frozenset[tuple[str, int]], dict[Step, torch.Tensor]] = {}  # by their sizes
        self._recipes: dict[Tensor, Callable[[], torch.Tensor]] = {}

    # Values

    def know(self, value: Tensor, tensor: torch.Tensor) -> None:
        self._recipes.setdefault(value, lambda: tensor)

    def note(self, op: OpOverload, arguments: dict[str, Any], results: Sequence[Any]) -> None:
        """Remember how to compute `results`, if the arguments are all known."""
        for x in leaves_of(arguments):
            is_unknown = isinstance(x, Tensor) and x not in self._recipes
            if is_unknown or isinstance(x, sympy.Expr | RuntimeScalar):
                return

        @functools.cache
        def run() -> list[Any]:
            recipes = self._recipes
            given = map_leaves(lambda x: recipes[x]().clone() if isinstance(x, Tensor) else x, arguments)
            return leaves_of(schemas.call(op, given))

        for position, result in enumerate(results):
            if isinstance(result, Tensor):
                self._recipes.setdefault(result, lambda position=position: run()[position])  # type: ignore[misc]

    def value_of(self, value: Tensor) -> torch.Tensor | None:
        if value not in self._recipes:
            return None
        with outside_modes():
            return self._recipes[value]().detach()

    # Layouts

    def is_contiguous(self, step: Step, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        if step.is_dense and memory_format == torch.contiguous_format:
            return True
        return self._decide([step], lambda x: x.is_contiguous(memory_format=memory_format))

    def starts_dense_storage(self, step: Step) -> bool:
        return self._decide([step], lambda x: x.is_contiguous() and not x.storage_offset())

    def is_view(self, step: Step) -> bool:
        """Whether the result of an op such as `reshape` shares its operand's memory."""
        assert step.op is not None
        op, sources = step.op, step.sources

        def shares(*fakes: torch.Tensor, point: dict[str, int]) -> bool:
            result = self._fakes.run(op, _arguments(step, dict(zip(sources, fakes, strict=True)), point))
            return storage_id(result) == storage_id(fakes[0])

        return self._decide(sources, shares, step.shape, wants_point=True)

    def dense_order(self, step: Step) -> Sequence[int] | None:
        """Its axes from the outermost in memory, or None if its elements leave gaps or overlap."""
        if step.is_dense:
            return range(len(step.shape))
        fake = self._replayed(_ancestry([step]), self._b.usual_point())[step]
        for order in (memory_order(fake), range(fake.ndim)):
            if order and self._decide([step], lambda x, order=order: x.permute(*order).is_contiguous()):
                return order
        return None

    def strides(self, step: Step) -> list[Size]:
        """For a tensor that is no view."""
        order = self.dense_order(step) if step.shape else ()
        return (
            list(self.at_plain_sizes(step).stride()) if order is None else _dense_strides(step.shape, order)
        )

    def has(self, step: Step, flag: Callable[[torch.Tensor], bool]) -> bool:
        """For `is_conj` and `is_neg`, which only a view sets."""
        return not step.is_dense and self._decide([step], flag)

    def at_plain_sizes(self, step: Step) -> torch.Tensor:
        steps = _ancestry([step])
        numbers = leaves_of([(each.shape, each.arguments) for each in steps])
        for size in dict.fromkeys(x for x in numbers if isinstance(x, sympy.Expr)):
            self._b.static(size, "")
        point = {**self._b.usual_point(), **(self._b.domain.point() or {})}
        return self._replayed(steps, point)[step]

    def at(self, steps: Sequence[Step], point: dict[str, int]) -> list[torch.Tensor]:
        """Return tensors without data that lie in memory as these do at `point`."""
        fakes = self._replayed(_ancestry(steps), point)
        return [fakes[step] for step in steps]

    def _decide(
        self, asked: Sequence[Step], ask: Callable[..., bool], shape: Shape = (), wants_point: bool = False
    ) -> bool:
        """Layouts differ only by which axes have under two elements, and which slices are whole."""
        steps = _ancestry(asked)
        shapes = [*(step.shape for step in steps), shape]
        sizes = dict.fromkeys(size for each in shapes for size in each if not isinstance(size, int))
        tests: list[Condition] = [le(size, bound) for size in sizes for bound in (0, 1)]
        for step in (step for step in steps if step.op and schemas.viewed_argument(step.op)):
            whole = step.sources[0].shape
            if len(whole) == len(step.shape) and sorted(map(str, whole)) != sorted(map(str, step.shape)):
                tests += [eq(a, b) for a, b in zip(whole, step.shape, strict=True) if a != b]
        cases = self._b.domain.cases(tests)
        outcomes: dict[bool, list[list[Condition]]] = {True: [], False: []}
        for case in cases.points:
            point = self._b.usual_point() | case
            fakes = self._replayed(steps, point)
            with self._fakes.active():
                answer = ask(*(fakes[step] for step in asked), **({"point": point} if wants_point else {}))
            outcomes[bool(answer)].append(outcomes_at(point, tests))
        if not cases.is_complete:
            known = any_of(*(all_of(*case) for case in (*outcomes[True], *outcomes[False])))
            self._b.limit(known, "how a tensor lies in memory is known only there; narrow the Dims' ranges")
        return self._b.decide(_separating(outcomes[True], outcomes[False]))

    def _replayed(self, steps: Sequence[Step], point: dict[str, int]) -> dict[Step, torch.Tensor]:
        fakes = self._replays.setdefault(frozenset(point.items()), {})
        for step in steps:
            if step in fakes:  # a chain of views is asked about after each link
                continue
            shape = [max(evaluate(size, point), 0) for size in step.shape]
            made = None
            if step.op and not step.is_dense:
                made = self._fakes.attempt(step.op, _arguments(step, fakes, point))
                made = (leaves_of(made)[step.position :] or [None])[0]
            fakes[step] = self._fakes.empty(step.dtype, shape, step.order) if made is None else made
        return fakes


def _dense_strides(shape: Shape, order: Sequence[int]) -> list[Size]:
    """`order` has the axes from the outermost in memory."""
    stored = [shape[axis] for axis in order]
    return [product(stored[order.index(axis) + 1 :]) for axis in range(len(shape))]


def _arguments(step: Step, fakes: dict[Step, torch.Tensor], point: dict[str, int]) -> dict[str, Any]:
    return map_leaves(lambda x: fakes[x] if isinstance(x, Step) else concrete(x, point), step.arguments)


def _ancestry(asked: Sequence[Step]) -> list[Step]:
    """The steps that decide the layouts of these, in order."""
    found, pending = set(asked), list(asked)
    while pending:
        if (step := pending.pop()).joined_by is not None:
            raise CannotJoin(step.joined_by)
        new = [] if step.is_dense else [each for each in step.sources if each not in found]
        found.update(new)
        pending += new
    return sorted(found, key=lambda step: step.serial)


def _separating(wanted: list[list[Condition]], others: list[list[Condition]]) -> Condition:
    """A short condition that holds for the `wanted` combinations of outcomes, and for no `others`."""
    clauses: list[list[Condition]] = []
    for clause in wanted:
        if any(set(known) <= set(clause) for known in clauses):
            continue
        for part in clause[::-1]:
            shorter = [each for each in clause if each != part]
            if not any(set(shorter) <= set(other) for other in others):
                clause = shorter
        clauses.append(clause)
    return any_of(*(all_of(*clause) for clause in clauses))
