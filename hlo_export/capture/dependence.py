"""What a value of a trace was computed from."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import sympy

from hlo_export.capture.tracing.numbers import Extreme
from hlo_export.capture.tracing.tensors import Traced
from lowering.aten.internals import SYMBOLIC_NUMBERS, expression_of
from lowering.ir import RuntimeScalar, Tensor, inputs_of
from shape_inference import names_in
from shape_inference.conditions import condition_names

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


def depends_on_values(
    tracer: Tracer, parts: Iterable[Any], weights: Collection[str] = (), given: Iterable[Any] = ()
) -> bool:
    """Whether any of `parts` comes from the values of an input, of the state or of one of these weights.

    What does not is a function of the sizes, and of the ints that are `given`.
    """
    return any(not isinstance(each, str) for each in origins(tracer, parts, weights, given))


def origins(
    tracer: Tracer, parts: Iterable[Any], weights: Collection[str] = (), given: Iterable[Any] = ()
) -> Iterator[Tensor | RuntimeScalar | str]:
    """Yield the values, and the names of the Dims, that `parts` come from other than by way of `given`."""
    pending = [source for part in parts for source in _sources(tracer, part)]
    binders = {op.attributes["name"]: op.operands[0] for op in tracer.b.main.ops if op.name == "bind_size"}
    seen: set[Any] = {each for part in given for each in _sources(tracer, part) if isinstance(each, str)}
    while pending:
        if (each := pending.pop()) in seen:
            continue
        seen.add(each)
        if isinstance(each, str) and each in binders:
            pending.append(binders[each])
        elif isinstance(each, str | RuntimeScalar) or each.op is None:
            yield each
        elif each.op.name == "constant":
            if each.op.attributes["name"] in weights:
                yield each
        else:
            pending += inputs_of(each.op)
            pending += names_in(*each.shape, *(size for shape in each.op.sizes for size in shape))
            pending += condition_names(each.op.attributes["test"]) if each.op.name == "choose" else ()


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
        return [source for each in tracer.texts.sources(part) for source in _sources(tracer, each)]
    return []
