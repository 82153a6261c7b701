"""Walking an FX graph, and checking each result against what PyTorch recorded for it."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from lowering.aten import resizing, schemas
from lowering.aten.context import Context
from lowering.aten.control_flow import CONTROL_FLOW
from lowering.aten.dispatch import ITEMS, Dispatcher, Rules, require_dense
from lowering.aten.fx.locations import location_of
from lowering.aten.fx.nodes import needed_nodes, recorded, starts_dense_storage, viewed_inputs
from lowering.aten.internals import SYMBOLIC_NUMBERS, OpOverload, expression_of, has_kernel
from lowering.aten.numbers.proxies import KINDS
from lowering.aten.numbers.symbols import NotASize, Symbols
from lowering.aten.refs import Ref, leaves_of, map_leaves, read_all
from lowering.aten.registry import aten
from lowering.aten.rules.indexing.items import assume, bound_item
from lowering.aten.rules.linalg.solvers import FACTORISE_BY_LAYOUT
from lowering.aten.user_ops.marks import MARKS
from lowering.ir import LoweringError, Obstacle, Tensor, Unsupported, dtypes, obstacle_from
from lowering.library.triangular import transposed
from shape_inference import DimRange, SizeEnv, eq, format_size


class Interpreter:
    def __init__(self, sizes: SizeEnv, rules: Rules = None) -> None:
        self.dispatcher = Dispatcher(Context(sizes), rules)
        self.b = self.dispatcher.b
        self.symbols = Symbols(sizes)
        self.obstacles: dict[torch.fx.Node, Obstacle] = {}
        self.autocast = False
        self.storage_is_recorded = True  # a graph that was loaded from a file has lost its aliasing
        self._first_fault: Exception | None = None

    def raise_obstacles(self) -> None:
        if self.obstacles:
            raise LoweringError(self.obstacles.values()) from self._first_fault

    def run(self, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> Any:
        """The graph's results. Tensors come and go as `Ref`s. Nodes that fail go to `obstacles`."""
        values: dict[torch.fx.Node, Any] = {}
        remaining, needed, outer = iter(arguments), needed_nodes(module.graph), self.b.location

        def look_up(value: Any) -> Any:
            return map_leaves(lambda x: values[x] if isinstance(x, torch.fx.Node) else x, value)

        for node in filter(needed.__contains__, module.graph.nodes):
            if node.op == "placeholder":
                values[node] = next(remaining)
                self._name_unknowns(read_all(values[node]), recorded(node), again=self.b.in_region)
            elif node.op == "get_attr":
                value = operator.attrgetter(node.target)(module)
                is_tensor = isinstance(value, torch.Tensor)
                values[node] = Ref(self.b.constant(dtypes.to_numpy(value).copy())) if is_tensor else value
            elif node.op == "output":
                self.b.location = outer
                return look_up(node.args[0])
            else:
                here = location_of(node)
                self.b.location = here if here.file else dataclasses.replace(outer, op=here.op)
                values[node] = self._attempt(node, look_up(node.args), look_up(node.kwargs), values)

    def _attempt(self, node: Any, args: Any, kwargs: Any, values: Mapping[Any, Any]) -> Any:
        location = self.b.location
        try:
            result = self._lower(node, args, kwargs, values)
            if node.target is not operator.getitem:
                self._compare(node, read_all(result))
            return result
        except Exception as error:
            if not isinstance(error, Unsupported):
                self._first_fault = self._first_fault or error
            self.obstacles[node] = obstacle_from(error, location)
        return map_leaves(self._substitute, recorded(node))

    def _lower(self, node: Any, args: Any, kwargs: Any, values: Mapping[Any, Any]) -> Any:
        target, wanted = node.target, recorded(node)
        if target is operator.getitem:
            return args[0][args[1]]
        if target is aten._assert_scalar.default:
            return self._assert(node, *args)
        is_arithmetic = type(wanted) in KINDS and target not in ITEMS
        if is_arithmetic and self.symbols.knows(expression := expression_of(wanted)):
            return self.symbols.value(expression, KINDS[type(wanted)])
        if not isinstance(target, OpOverload):
            if (name := getattr(target, "__name__", "")) in CONTROL_FLOW:
                return CONTROL_FLOW[name](self, *args, **kwargs)
            if isinstance(wanted, int | float):
                return wanted
            raise Unsupported("it is no ATen op, and has no rule", "write it with other ops")
        if "as_strided" in str(target):
            require_dense(starts_dense_storage(recorded(node.args[0])))
        given = schemas.by_name(target, args, kwargs)
        if self.autocast and isinstance(wanted, torch.Tensor) and has_kernel(target, "AutocastCPU"):
            given = map_leaves(lambda x: self._autocast(x, wanted.dtype), given)
        if target in FACTORISE_BY_LAYOUT and not recorded(node.args[0]).is_contiguous():
            given["A"] = Ref(transposed(given["A"].read()))
        result = self.dispatcher.call(target, given)
        if target in resizing.RESIZES and resizing.moves_elements(given["self"], result):
            require_dense(starts_dense_storage(recorded(node.args[0])))
        if isinstance(wanted, torch.SymInt) and not self.symbols.knows(expression_of(wanted)):
            bound_item(self.b, result, wanted)
        if schemas.written_arguments(target) or target.name() in MARKS:
            return result
        parents = {i: values[x] for i, x in viewed_inputs(node, self.storage_is_recorded).items()}
        return self.dispatcher.as_views(target, given, read_all(result), parents.get)

    def _autocast(self, value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, Ref) and value.read().dtype.is_floating_point and dtype.is_floating_point:
            return Ref(self.b.convert(value.read(), dtype))
        return value

    def _assert(self, node: Any, claim: Any, message: str) -> None:
        test = recorded(node.args[0]) if isinstance(node.args[0], torch.fx.Node) else node.args[0]
        try:
            assume(self.b, self.symbols.condition(sympy.S(expression_of(test))))
        except NotASize:
            self.b.check(self.b.tensor(claim, torch.bool), message)

    def _pairs(self, result: Any, wanted: Any) -> list[tuple[Any, sympy.Basic]]:
        """Each size or number of `result`, with PyTorch's expression for it."""
        if isinstance(wanted, SYMBOLIC_NUMBERS):
            return [(result, expression_of(wanted))]
        if isinstance(wanted, torch.Tensor) and isinstance(result, Tensor):
            sizes = zip(result.shape, wanted.shape, strict=False)
            return [(mine, expression_of(theirs)) for mine, theirs in sizes if not isinstance(theirs, int)]
        return []

    def _name_unknowns(self, result: Any, wanted: Any, again: bool = False) -> None:
        """Learn what the symbols that PyTorch made up for values and their sizes stand for."""
        for mine, expression in self._pairs(result, wanted):
            is_name = expression.is_Symbol or isinstance(expression, sympy.Eq)
            made_up = is_name and all(str(name)[0] in "uz" for name in expression.free_symbols)
            carried = again and made_up and expression.is_Symbol  # a loop's body may be lowered twice
            if carried or (is_name and not self.symbols.knows(expression)):
                self.symbols.bind(expression, mine)

    def _compare(self, node: Any, results: Any) -> None:
        expected = leaves_of(recorded(node))
        if all(wanted is None for wanted in expected):
            return
        if len(expected) != len(results := leaves_of(results)):
            raise Unsupported(f"its rule gives {len(results)} results, but PyTorch gives {len(expected)}")
        used = {user.args[1] for user in node.users if user.target is operator.getitem and user.users}
        for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            self._name_unknowns(result, wanted)
            # Kernels disagree about the extra results that they save for the backward pass.
            if isinstance(wanted, torch.Tensor) and (position == 0 or position in used):
                self._compare_tensor(node, result, wanted)

    def _compare_tensor(self, node: Any, result: Any, wanted: torch.Tensor) -> None:
        sizes = self.b.sizes
        fault = Unsupported(f"its rule gives {result}, but PyTorch gives {wanted.dtype} {list(wanted.shape)}")
        if not isinstance(result, Tensor) or (result.dtype, result.rank) != (wanted.dtype, wanted.ndim):
            raise fault
        for mine, expression in zip(result.shape, map(expression_of, wanted.shape), strict=True):
            theirs = self.symbols.size(expression) if self.symbols.knows(expression) else mine
            if sizes.equal(mine, theirs):
                continue
            if sizes.holds_for_example(eq(mine, theirs)) is False:
                raise fault
            self.b.require(eq(mine, theirs), f"{format_size(mine)} must be {format_size(theirs)}")

    def _substitute(self, wanted: Any) -> Any:
        """Something of the right type in place of a failed node, so that later obstacles are found too."""
        numbers = list(wanted.shape) if isinstance(wanted, torch.Tensor) else [wanted]
        for name in set().union(*(expression_of(n).free_symbols for n in numbers if type(n) in KINDS)):
            if not self.symbols.knows(name):
                self.symbols.bind(name, self.b.sizes.declare(DimRange(self.b.sizes.fresh_name("n"), 0, None)))
        if type(wanted) in KINDS:
            return self.symbols.value(expression_of(wanted), KINDS[type(wanted)])
        if not isinstance(wanted, torch.Tensor):
            return wanted
        dtype = wanted.dtype if dtypes.is_supported(wanted.dtype) else torch.float32
        try:
            return Ref(self.b.value(dtype, self.symbols.shape(wanted)))
        except NotASize:
            self.raise_obstacles()
