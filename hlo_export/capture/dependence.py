"""What a value of a trace was computed from."""

from collections.abc import Collection, Iterable
from typing import Any

import sympy

from hlo_export.capture.tracing.numbers import Extreme, Number
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.tracer import Tracer
from lowering.aten.internals import SYMBOLIC_NUMBERS, expression_of
from lowering.ir import RuntimeScalar, Tensor, inputs_of
from shape_inference import names_in
from shape_inference.conditions import condition_names


def depends_on_values(tracer: Tracer, parts: Iterable[Any], weights: Collection[str] = ()) -> bool:
    """Whether any of `parts` comes from the values of an input, of the state or of one of these weights.

    What does not is a function of the sizes alone.
    """
    pending = [source for part in parts for source in _sources(tracer, part)]
    binders = {op.attributes["name"]: op.operands[0] for op in tracer.b.main.ops if op.name == "bind_size"}
    seen = set()
    while pending:
        if (each := pending.pop()) in seen:
            continue
        seen.add(each)
        if isinstance(each, str):
            pending += [binders[each]] if each in binders else []
        elif isinstance(each, RuntimeScalar) or each.op is None:
            return True
        elif each.op.name == "constant":
            if each.op.attributes["name"] in weights:
                return True
        else:
            pending += inputs_of(each.op)
            pending += names_in(*each.shape, *(size for shape in each.op.sizes for size in shape))
            pending += condition_names(each.op.attributes["test"]) if each.op.name == "choose" else ()
    return False


def _sources(tracer: Tracer, part: Any) -> list[Tensor | RuntimeScalar | str]:
    """Return the graph's values that a stand-in stands for, and the names of the Dims that it uses."""
    if isinstance(part, Traced):
        return [part.content.ref.read()]
    if isinstance(part, Extreme):
        return [source for option in part.options for source in _sources(tracer, option)]
    if isinstance(part, SYMBOLIC_NUMBERS):
        known = [tracer.symbols.known[name] for name in expression_of(part).free_symbols]
        names = names_in(*(each for each in known if isinstance(each, sympy.Expr)))
        return [*names, *(each for each in known if isinstance(each, RuntimeScalar))]
    if isinstance(part, str):
        made_from = tracer.texts.sources(part)
        return [x for each in made_from if isinstance(each, Number | Traced) for x in _sources(tracer, each)]
    return []
