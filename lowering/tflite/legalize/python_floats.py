"""Emulated float64, which needs its 64-bit integers in a narrowed file too."""

from lowering.ir import Op
from lowering.library.softfloat import PYTHON_FLOAT
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.views import View


@handles(PYTHON_FLOAT)
def python_float(c: Legalizer, op: Op, *operands: View) -> list[View]:
    with c.wide():
        pairs = zip(operands, op.operands, strict=True)
        widened = [view.holding(c.e.cast(view.value, c.compute_dtype(x.element))) for view, x in pairs]
        results = c.inline(op.regions[0], widened)
    return [
        view.holding(c.rounded(view.value, x.element)) for view, x in zip(results, op.results, strict=True)
    ]
