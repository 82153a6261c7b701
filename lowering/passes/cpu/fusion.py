"""Barriers where XLA's CPU compiler would otherwise repeat work.

It fuses every cheap op into each of its users. A residual sum is then added up again in every later layer,
and a per-channel scale is worked out again for every pixel.
"""

import dataclasses

from lowering.ir import Graph, Module, Op, Tensor, Trait, define
from lowering.passes.cpu.layout import FEW_ROWS

_LEAST = 1024  # elements from which a loop costs more than starting another

define("optimization_barrier", 1, "", Trait.COPIES)


def _must_be_stored(op: Op, users: list[Op]) -> bool:
    """Return whether the result of a `pad` or a `dot_general` needs a barrier."""
    (result,) = op.results
    if op.name == "pad":  # else each tap of a depthwise convolution tests for the edges
        return len(users) > 1 and result.numel >= _LEAST
    # XLA would fold the transpose into the product, and so undo `lay_out_for_cpu`.
    is_narrow = result.rank == 2 and result.shape[1] <= FEW_ROWS < result.shape[0]
    return is_narrow and [user.name for user in users] == ["transpose"]


def _read_often(op: Op) -> list[Tensor]:
    """Return the operands whose elements `op` reads many times over."""
    if op.name not in ("broadcast_in_dim", "take"):
        return []
    x = op.operands[-1]
    (result,) = op.results
    return [x] if x.numel > 1 and result.numel >= max(_LEAST, 8 * x.numel) else []


def _worth_keeping(main: Graph) -> set[Tensor]:
    """Return the tensors that are cheaper to store than to compute again in each of their users."""
    users = main.users()
    kept: set[Tensor] = set()
    reads: dict[Tensor, frozenset[Tensor]] = {}  # the stored arrays of its own size that a fused value reads
    computed: set[Tensor] = set()  # the fused values that take arithmetic, and not only moves
    for op in main.ops:
        kept.update(computed.intersection(_read_often(op)))
        if op.name == "broadcast_in_dim":
            reads[op.results[0]] = frozenset()
        elif op.name in ("dot_general", "pad") and _must_be_stored(op, users[op.results[0]]):
            kept.update(op.results)
        elif op.has(Trait.ELEMENTWISE | Trait.REARRANGES):
            (result,) = op.results
            reads[result] = frozenset().union(*(reads.get(x, {x}) for x in op.operands))
            if op.has(Trait.ELEMENTWISE) or op.operands[0] in computed:
                computed.add(result)
            is_shared = len(users[result]) > 1 or any(user.name == "reduce" for user in users[result])
            if is_shared and len(reads[result]) > 1 and result.numel >= _LEAST:
                kept.add(result)
                reads[result] = frozenset({result})
                computed.discard(result)
    return kept


def limit_fusion(module: Module) -> Module:
    """Return the static `module` with barriers. Only the writer can take it: no other pass knows them."""
    main = module.main
    kept = _worth_keeping(main)
    guarded: dict[Tensor, Tensor] = {}  # the result of each kept tensor's barrier
    ops = []
    for op in main.ops:
        ops.append(dataclasses.replace(op, operands=tuple(guarded.get(x, x) for x in op.operands)))
        for x in kept.intersection(op.results):
            barrier = Op("optimization_barrier", (x,), {}, op.location)
            guarded[x] = Tensor(x.element, x.shape, x.builder, barrier)
            barrier.results = (guarded[x],)
            ops.append(barrier)
    results = [guarded.get(x, x) for x in main.results]
    return dataclasses.replace(module, main=Graph(main.parameters, ops, results))
