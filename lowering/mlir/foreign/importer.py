"""The driver, which runs a module's ops on the builder. `ops/` has a handler for each."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from lowering.ir import (
    BOOL,
    FLOAT32,
    Builder,
    Graph,
    Location,
    LoweringError,
    Obstacle,
    Op,
    Tensor,
    Trait,
    Unsupported,
    dtypes,
)  # fmt: skip
from lowering.ir.ops import Attributes, OpDef
from lowering.ir.size_policy import SizePolicy, default_message
from lowering.mlir.foreign.quantized import Grid
from lowering.mlir.foreign.size_reader import FromValues, Place, SizeReader
from lowering.mlir.foreign.syntax import Block, Node, ParsedModule, Type, Value
from lowering.passes.rewriter import Rewriter
from shape_inference import Condition, DimRange, Shape, Size, eq
from shape_inference.conditions import condition_names

MOST_AXES, MOST_ELEMENTS = 32, 2**31 - 1
REWRITE = "write that part of the model with other ops"
_TOKEN = "!stablehlo.token"
# What these say cannot change a result. Nor can an attribute with a dialect's prefix, by MLIR's rules.
_HINTS = {"no_inline", "arg_attrs", "res_attrs", "xla_shape", "result_layout", "source_layout"}
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Handler:
    """`function(importer, node, *operands, **attributes)` gives the result, or a list of them."""

    function: Callable[..., Any]
    attributes: Collection[str]
    keeps_levels: bool  # whether it takes and gives quantised tensors as they are stored


HANDLERS: dict[str, Handler] = {}


def handles(
    names: str, prefix: str = "stablehlo.", keeps_levels: bool = False
) -> Callable[[_Function], _Function]:
    """A handler's keyword-only parameters are the attributes that it reads. Any other is refused."""

    def register(function: _Function) -> _Function:
        parameters = inspect.signature(function).parameters.values()
        attributes = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}
        for name in names.split():
            HANDLERS[name if "." in name and prefix == "stablehlo." else prefix + name] = Handler(
                function, attributes, keeps_levels
            )
        return function

    return register


def obstacles_in(nodes: Sequence[Node]) -> list[Obstacle]:
    """The ops and attributes that have no handler."""
    found = []
    for node in nodes:
        if (handler := HANDLERS.get(node.name)) is None:
            found.append(Obstacle(node.location, *_refusal(node.name)))
            continue
        for key, value in node.attributes.items():
            if "." not in key and key not in _HINTS and key not in handler.attributes:
                found.append(
                    Obstacle(node.location, f"its attribute {key} = {value} is not supported", "leave it out")
                )
    return found


def _refusal(name: str) -> tuple[str, str]:
    if name.startswith("custom call"):
        fix = f"{REWRITE}; or export with platforms=['tpu'], for which JAX needs fewer such calls"
        return "it runs native code, which is not part of the module", fix
    if name.startswith("stablehlo.rng"):
        return (
            "each consumer draws other numbers for it",
            "use JAX's default threefry keys, or pass the noise in",
        )
    if any(word in name for word in ("all_", "collective", "replica", "partition", "_scatter", "manual")):
        return "it needs several devices", "export the function for one device"
    return "there is no such op on one device without a host", REWRITE


def storage_of(kind: Type) -> np.dtype:
    if kind.text == _TOKEN:  # it only orders effects, and no op with effects is imported
        return BOOL
    if grid := Grid.of(kind):
        return grid.storage
    if kind.element not in dtypes.NAMES:
        raise Unsupported(f"the type {kind.text} is not supported", "use a ranked tensor of a standard dtype")
    if len(kind.shape) > MOST_AXES:
        raise Unsupported(f"a tensor has more than the limit of {MOST_AXES} axes")
    return dtypes.parse(kind.element)


def dtype_of(node: Node) -> np.dtype:
    """That in which a handler gives the first result."""
    kind = node.results[0].type
    return FLOAT32 if Grid.of(kind) else storage_of(kind)


class ImportPolicy(SizePolicy[Builder]):
    """The sizes have no example yet, so each condition on the inputs' Dims becomes a constraint."""

    def __init__(self, declared: Collection[str]) -> None:
        self._declared = frozenset(declared)

    def enforce(self, b: Builder, condition: Condition, message: str) -> None:
        if b.sizes.proves(condition):
            return
        message = message or default_message(condition)
        if not (names := condition_names(condition)):
            raise Unsupported(message)
        if names <= self._declared:
            b.sizes.require(condition, str(b.location) if b.location.file else "")
        else:
            b.check(b.truth(condition), message)

    def enforce_op(self, b: Builder, op: OpDef, shapes: Sequence[Shape], attributes: Attributes) -> None:
        """MLIR verifies only the static sizes, and puts no limit on them."""
        assert op.shape is not None
        if shapes:
            super().enforce_op(b, op, shapes, attributes)
        result = map(b.sizes.simplify, op.shape(*shapes, **op.map_sizes(attributes, b.sizes.simplify)))
        if math.prod(size for size in result if isinstance(size, int) and size) > MOST_ELEMENTS:
            raise Unsupported(f"a tensor has more than the limit of {MOST_ELEMENTS:,} elements")


class _Lifter(Rewriter):
    """Applies a function of scalars to each element."""

    def rewrite(self, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if op.name == "composite":
            return self.decompose(op, *operands)
        if op.has(Trait.ELEMENTWISE):
            shape = self.b.broadcast_shapes(*(x.shape for x in operands))
            return self.copy(op, *(self.b.broadcast(x, shape) for x in operands))
        if op.regions or any(x.rank for x in (*operands, *op.results)):
            raise Unsupported(f"its body has a {op.name}, which does not work element by element", REWRITE)
        return self.copy(op, *operands)


class Importer:
    def __init__(self, source: ParsedModule, b: Builder) -> None:
        self.source, self.b, self.reader = source, b, SizeReader(b.sizes)
        self.values: dict[Value, Any] = {}  # a tensor, or a tuple of such values
        self.weight_names: dict[Node, str] = {}
        self.taken_names: set[str] = set()
        self.labels: dict[Tensor, str] = {}  # what the producer calls some arguments
        self.dim_labels: dict[str, Tensor] = {}  # the scalar that holds each of the producer's Dims

    def run(self, block: Block, *arguments: Any) -> list[Any]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        outer = self.b.location
        for node in block.nodes:
            self.b.location = (
                node.location if node.location.file else Location(node.name, outer.file, outer.line)
            )
            try:
                self.values.update(zip(node.results, self._results(node), strict=True))
            except Unsupported as error:
                raise LoweringError([Obstacle(self.b.location, error.reason, error.fix)]) from None
            except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
                raise LoweringError(
                    [Obstacle(self.b.location, f"it breaks the spec's constraints: {error!r}")]
                ) from error
        self.b.location = outer
        return [self.values[x] for x in block.results]

    def _results(self, node: Node) -> list[Any]:
        handler, operands = HANDLERS[node.name], [self.values[x] for x in node.operands]
        grids = [None if handler.keeps_levels else Grid.of(x.type) for x in (*node.operands, *node.results)]
        if any(grids) and node.regions:
            raise Unsupported("its body works on quantised tensors", "dequantise before this op")
        operands = [grid.floats(self.b, x) if grid else x for x, grid in zip(operands, grids, strict=False)]
        attributes = {key: value for key, value in node.attributes.items() if key in handler.attributes}
        made = handler.function(self, node, *operands, **attributes)
        triples = zip(
            [made] if isinstance(made, Tensor) else made, grids[len(operands) :], node.results, strict=True
        )
        return [self._typed(grid.levels(self.b, x) if grid else x, value.type) for x, grid, value in triples]

    def _typed(self, x: Any, kind: Type) -> Any:
        if kind.parts is not None:
            return x
        if (x.element, x.rank) != (storage_of(kind), len(kind.shape)):
            raise Unsupported(f"it gives {x}, but its type is {kind.text}")
        for size, fixed in zip(x.shape, kind.shape, strict=True):
            if fixed is not None and size != fixed:
                self.b.require(eq(size, fixed))
        return x

    def size(self, x: Tensor, place: Place = ()) -> Size:
        """An element of `x`. Where values reach it, they become a new Dim."""
        while True:
            try:
                return self.reader.element(x, place)
            except FromValues as error:
                dim = DimRange(self.b.sizes.fresh_name("count"), 0, None)
                self.reader.known[error.x, error.place] = self.b.bind_size(
                    self.item(error.x, error.place), dim
                )

    def sizes(self, x: Tensor) -> Shape:
        """The elements of `x`, in order."""
        shape = [self.b.static(size, "the number of sizes") for size in x.shape]
        return tuple(self.size(x, place) for place in np.ndindex(*shape))

    def fixed(self, x: Tensor, what: str) -> list[int]:
        return [self.b.static(size, what) for size in self.sizes(x)]

    def position(self, x: Tensor, place: Place = ()) -> Size | Tensor:
        """An element of `x`: as a size if it is one, and else as a scalar."""
        try:
            return self.reader.element(x, place)
        except FromValues:
            return self.item(x, place)

    def item(self, x: Tensor, place: Place) -> Tensor:
        return self.b.reshape(self.b.slice(x, place, [i + 1 for i in place]), ())

    def function(self, block: Block) -> Graph:
        """A region that takes scalars."""
        like = [self.b.value(storage_of(x.type), ()) for x in block.arguments]
        return self.b.region(like, functools.partial(self.run, block))

    def lifted(
        self, function: Graph, *arguments: Tensor, results: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        """`function` on each element of the arguments, or only these `results` within it."""
        graph = Graph(
            function.parameters, function.ops, list(function.results if results is None else results)
        )
        graph.prune()
        lifter, shape = _Lifter(self.b), self.b.broadcast_shapes(*(x.shape for x in arguments))
        lifter.values.update({x: x for x in graph.captured()})
        return [self.b.broadcast(x, shape) for x in lifter.inline(graph, arguments)]


def window_lists(rank: int, **lists: Sequence[int] | None) -> Mapping[str, list[int]]:
    """Strides and dilations, which are 1 where they are left out."""
    return {key: [1] * rank if given is None else list(given) for key, given in lists.items()}
