"""The entry point that `torch.compile(backend="stablehlo")` loads."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from hlo_export.compile import internals, report
from hlo_export.compile.partition import Partition
from hlo_export.compile.piece import CompileOptions, Piece
from hlo_export.compile.symbols import GraphSymbols
from hlo_export.errors import ExportError
from lowering.aten.fx.locations import location_of
from lowering.aten.internals import OpOverload
from lowering.aten.schemas import written_arguments
from lowering.ir import Obstacle

internals.trace_xla_pools_as_aten()  # now, since Dynamo traces before it calls the backend


def stablehlo(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph from Dynamo. The options are "fallback" and "rules"."""
    if mode is not None:
        raise ExportError(f"the stablehlo backend has no modes; leave out mode={mode!r}")
    compile_graph = functools.partial(_compile, CompileOptions.parse(options or {}))
    return internals.aot_autograd(
        fw_compiler=functools.partial(compile_graph, is_forward=True),
        bw_compiler=functools.partial(compile_graph, is_forward=False),
        partition_fn=internals.min_cut_rematerialization_partition,
    )(module, example_inputs)


stablehlo.reset = report.forget  # type: ignore[attr-defined]  # torch.compiler.reset() calls it


def _writes(module: GraphModule) -> list[Obstacle]:
    """Splitting a graph reorders its nodes, which is safe since AOTAutograd moves the writes out of it."""
    nodes = (node for node in module.graph.nodes if isinstance(node.target, OpOverload))
    reason = "AOTAutograd left this write in the graph, so all of that graph runs in eager"
    return [Obstacle(location_of(node), reason) for node in nodes if written_arguments(node.target)]


def _compile(options: CompileOptions, module: GraphModule, inputs: Sequence[Any], is_forward: bool) -> Any:
    """Lower the largest pieces; each op that proves to be an obstacle splits them further."""
    placeholders = module.graph.find_nodes(op="placeholder")
    weights = {placeholders[i] for i in internals.weight_positions()} if is_forward else set()
    if writes := _writes(module):
        report.fall_back(writes, options.fallback)
        return internals.make_boxed_func(module.forward)
    symbols = GraphSymbols(module.graph)
    obstacles: dict[Node, Obstacle] = {}
    with internals.outside_tracing():
        while True:
            partition = Partition(module, symbols, obstacles)
            pieces = [Piece(part, symbols, weights, options) for part in partition.parts]
            found = {node: obstacle for piece in pieces for node, obstacle in piece.survey().items()}
            if not found:
                break
            obstacles.update(found)
    report.fall_back(obstacles.values(), options.fallback)
    return internals.make_boxed_func(partition.assemble(pieces).forward)
