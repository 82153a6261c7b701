"""What a module's own quantise and dequantise ops mean for a target with integer kernels."""

from lowering.ir import Builder, Module, Op, Tensor
from lowering.library.quantization import DEQUANTIZE, QUANTIZE
from lowering.passes.rewriter import Patterns, Rewriter

_MOST_DEPTH = 12  # ops from a tensor to the scale that is chosen for it
_PATTERNS = Patterns()


def rounds_tensors(module: Module) -> bool:
    return any(op.kind == QUANTIZE for op in module.main.walk())


def has_scales(module: Module) -> bool:
    return any(op.kind == DEQUANTIZE for op in module.main.walk())


class _Unrounder(Rewriter):
    def __init__(self, module: Module) -> None:
        super().__init__(Builder(module.sizes), _PATTERNS)
        self.users = module.main.users()
        self.results = module.main.results
        self.has_changed = False

    def only_multiplies(self, x: Tensor) -> bool:
        """Return whether only matrix products and convolutions read `x`."""

        def is_product(op: Op) -> bool:
            if op.name in ("reshape", "transpose"):
                return self.only_multiplies(op.results[0])
            return op.name in ("dot_general", "convolution")

        return x not in self.results and x in self.users and all(map(is_product, self.users[x]))


def _comes_from(y: Tensor, x: Tensor, depth: int) -> bool:
    """Return whether `y` is computed from `x` within `depth` ops."""
    if y is x:
        return True
    if depth == 0 or y.op is None:
        return False
    return any(_comes_from(each, x, depth - 1) for each in y.op.operands)


@_PATTERNS.on(DEQUANTIZE)
def _unrounded(r: _Unrounder, op: Op, *operands: Tensor) -> Tensor | None:
    rounding = op.operands[0].made_by(QUANTIZE)
    if not rounding or rounding.operands[1:] != op.operands[1:] or not r.only_multiplies(op.results[0]):
        return None
    x, scale, _ = rounding.operands
    has_8_bits = rounding.attributes["high"] - rounding.attributes["low"] >= 254
    if not has_8_bits or not _comes_from(scale, x, _MOST_DEPTH):
        return None
    r.has_changed = True
    return r.values[x]


def without_dynamic_rounding(module: Module) -> Module | None:
    """Return `module` without the rounding of layers' inputs to 8 bits by each call's range, or None.

    None means that it has no such rounding. A dynamic-range kernel does it by itself.
    """
    if not rounds_tensors(module):
        return None
    rewriter = _Unrounder(module)
    new = rewriter.run(module)
    return new if rewriter.has_changed else None
