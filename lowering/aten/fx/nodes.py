"""What PyTorch recorded about the nodes of a graph: their values, their aliasing and whether they matter."""

import operator
from typing import Any

import torch
from torch.fx import Node

from lowering.aten import schemas
from lowering.aten.internals import SYMBOLIC_NUMBERS, OpOverload, has_kernel, storage_id
from lowering.aten.refs import leaves_of
from lowering.aten.registry import aten

_DROPOUTS = [getattr(aten, name).default for name in schemas.DROPOUTS]


def recorded(node: Any) -> Any:
    """The fake tensors or symbolic numbers that PyTorch recorded for a node."""
    return node.meta.get("val", node.meta.get("example_value"))


def needed_nodes(graph: torch.fx.Graph) -> set[Node]:
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        pure = isinstance(node.target, OpOverload) and not schemas.written_arguments(node.target)
        # Norms update their statistics without saying so in their schemas.
        pure = pure and recorded(node) is not None and "_norm" not in str(node.target)
        pure = pure or node.target is operator.getitem or isinstance(recorded(node), SYMBOLIC_NUMBERS)
        if not pure or node.op == "placeholder" or not needed.isdisjoint(node.users):
            needed.add(node)
    return needed


def viewed_inputs(node: Any, storage_is_recorded: bool) -> dict[int, Node]:
    """For each result that shares its storage with an input, by position, that input."""
    # An idle dropout returns its input, though it is traced as a copy.
    if node.target in _DROPOUTS and not all(node.args[1:3]):
        return {0: node.args[0]}
    results = recorded(node) if storage_is_recorded else _recomputed(node)
    inputs = [x for x in reversed(node.all_input_nodes) if torch.is_tensor(recorded(x))]
    owners = {storage_id(recorded(x)): x for x in inputs}
    tensors = {i: storage_id(x) for i, x in enumerate(leaves_of(results)) if torch.is_tensor(x)}
    return {i: owners[storage] for i, storage in tensors.items() if storage and storage in owners}


def _recomputed(node: Any) -> Any:
    """The node's results from its recorded arguments, where that can tell which of them are views."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), recorded)
    mode = next((x.fake_mode for x in leaves_of((args, kwargs)) if hasattr(x, "fake_mode")), None)
    may_view = schemas.viewed_argument(node.target) or has_kernel(node.target, "CompositeImplicitAutograd")
    if mode is None or not may_view:
        return None
    with mode, mode.shape_env.suppress_guards(), mode.shape_env.ignore_fresh_unbacked_symbols():
        return node.target(*args, **kwargs)


def starts_dense_storage(fake: torch.Tensor) -> bool:
    def hint(n: Any) -> Any:
        return n.node.hint if isinstance(n, torch.SymInt) else n

    step = 1
    for size, stride in zip(map(hint, fake.shape[::-1]), map(hint, fake.stride()[::-1]), strict=True):
        if size is None or (size != 1 and stride != step):
            return False
        step *= max(size, 1)
    return hint(fake.storage_offset()) == 0
