"""Splitting off the work that depends only on weights, so that it is done once."""

import math
from collections.abc import Collection, Sequence

from lowering.ir import Builder, Graph, Module, Op, Tensor, sorting_order
from lowering.passes.rewriter import Patterns, Rewriter
from shape_inference import SizeEnv, is_static

_SMALL = 16 << 10  # bytes up to which a weight is compiled in, where it costs nothing per call
_PATTERNS = Patterns()


class _KernelLayout(Rewriter):
    def __init__(self, module: Module) -> None:
        super().__init__(Builder(module.sizes), _PATTERNS)
        self.fixed: set[Tensor] = set()  # the values that depend on no input
        for op in module.main.walk():
            if op.name != "size" and not op.regions and self.fixed.issuperset(op.operands):
                self.fixed.update(op.results)


@_PATTERNS.on("convolution")
def _kernel_last(r: _KernelLayout, op: Op, x: Tensor, kernel: Tensor) -> Sequence[Tensor] | None:
    """Store a fixed kernel in the layout that XLA's CPU convolutions want.

    XLA folds the transpose back into the convolution.
    """
    if op.operands[1] not in r.fixed:
        return None
    order = [*range(2, x.rank), 1, 0]
    stored = r.b.transpose(kernel, order)
    back = {"permutation": tuple(sorting_order(order))}
    return r.copy(op, x, *r.b.append("transpose", [stored], back, [(kernel.element, kernel.shape)]))


def _is_large(x: Tensor) -> bool:
    return math.prod(x.shape) * x.element.itemsize > _SMALL


def hoist_weights(module: Module, for_cpu: bool) -> tuple[Module, Module]:
    """Return a prologue to run once, and `module` with the prologue's results as its last parameters.

    `module` must have no composites.
    """
    rewriter = _KernelLayout(module) if for_cpu else Rewriter(Builder(module.sizes))
    main = rewriter.run(module).main
    # The last transpose of each kernel must stay beside its convolution.
    kernels = {op.operands[1] for op in main.ops if for_cpu and op.name == "convolution"}
    hoisted = _worth_hoisting(main, kernels)
    remaining = [op for op in main.ops if op not in hoisted]
    made = {x for op in hoisted for x in op.results}
    passed_on = [x for x in Graph([], remaining, main.results).captured() if x in made]
    prologue = Graph([], [op for op in main.ops if op.results], passed_on)
    rest = Graph(main.parameters + passed_on, remaining, main.results)
    for graph in (prologue, rest):
        graph.prune()
    return Module.bare(prologue, SizeEnv()), Module.bare(rest, module.sizes)


def _worth_hoisting(main: Graph, kernels: Collection[Tensor]) -> set[Op]:
    """Return the ops that read only large weights.

    An op whose result is larger than those weights, such as a broadcast, is left: it is free where it is
    used.
    """
    stored: dict[Tensor, int] = {}  # for each fixed value, how many weights' elements it comes from
    hoisted = set()
    for op in main.ops:
        if not op.results or op.regions or op.name == "size" or not all(x in stored for x in op.operands):
            continue
        result = op.results[0]
        if not all(is_static(*sizes) for sizes in (result.shape, *op.sizes)) or result in kernels:
            continue
        is_weight = op.name == "constant" and _is_large(result)
        count = result.numel if is_weight else sum(stored[x] for x in op.operands)
        stored.update(dict.fromkeys(op.results, min(count, result.numel)))
        if 0 < result.numel <= count:
            hoisted.add(op)
    return hoisted
