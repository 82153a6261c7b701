"""Calling the rule of one op, beside PyTorch's own check of its arguments, and going on if there is none."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import sympy
import torch

from hlo_export.capture.tracing.fakes import concrete, disagreement
from hlo_export.capture.tracing.handlers import InvalidArguments
from hlo_export.capture.tracing.signals import Refusal
from hlo_export.errors import Unsupported
from lowering.aten.context import Context
from lowering.aten.dispatch import Dispatcher, require_dense
from lowering.aten.internals import OpOverload
from lowering.aten.refs import Ref, leaves_of, map_leaves, read_all, refer_to_all
from lowering.ir import RuntimeScalar, Tensor
from shape_inference import SizeEnv, evaluate, names_in

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


class Fault(Exception):
    """An op could not be lowered, as against one that eager refuses too."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def lowered(tracer: Tracer, op: OpOverload, given: dict[str, Any], arguments: Any, values: Any) -> Any:
    b = tracer.b
    sizes = [n for x in leaves_of(values) for n in (x.shape if isinstance(x, Tensor) else [x])]
    symbolic = [size for size in sizes if isinstance(size, sympy.Expr)]
    has_scalars = any(isinstance(size, RuntimeScalar) for size in sizes)
    expected = failure = None
    is_checked = (
        b.has_example
        and not has_scalars
        and not _follows_eager_run(
            tracer,
        )
    )
    if is_checked and not b.sizes.depends_on_values(names_in(*symbolic)):
        try:
            expected = tracer.session.fakes.results(op, values, b.sizes.examples)
        except Exception as error:
            if not symbolic or not b.may_be_caught():
                raise
            failure = error  # the rule may tell at which sizes
    try:
        if "as_strided" in op.name():
            require_dense(tracer.history.starts_dense_storage(given["self"].content.step))
        results = _call(tracer, op, given, arguments)
        is_comparable = expected is not None and b.has_example  # which the rule may have left
        if is_comparable and (fault := disagreement(op, read_all(results), expected, b.sizes.examples)):
            raise Unsupported(fault)
    except InvalidArguments:
        raise
    except Exception as error:
        if failure is None:
            raise Fault(error) from None
    if b.exploration.handlers.any_catch and not has_scalars and b.may_be_caught():
        is_known_to_fail = failure is not None and b.has_example  # the rule may have left the example
        _fail_as_pytorch_does(tracer, op, values, symbolic, is_known_to_fail=is_known_to_fail)
    return results


def _follows_eager_run(tracer: Tracer) -> bool:
    """Whether the ops here are compared with the example's eager run, by `checking.py`."""
    if not tracer.session.trusts_example or tracer.b.in_region:
        return False
    return not any(guard.is_on_values for guard in tracer.b.all_guards)


def _fail_as_pytorch_does(
    tracer: Tracer, op: OpOverload, values: Any, sizes: Any, is_known_to_fail: bool
) -> None:
    """Where PyTorch refuses what a rule takes, each size is a path, on which PyTorch is asked."""
    try:
        if not is_known_to_fail:
            tracer.session.fakes.results(op, values, tracer.b.smallest_point())
            return
    except Exception:
        pass
    for size in sizes:
        tracer.b.static(size, "")
    tracer.session.fakes.results(op, values, tracer.b.smallest_point())


def _call(tracer: Tracer, op: OpOverload, given: dict[str, Any], arguments: Any) -> Any:
    """A rule that needs a plain float gets each that it can be, on a path of its own."""
    try:
        return tracer.dispatcher.call(op, arguments)
    except Unsupported:
        floats = [tracer.adopted_number(x) for x in leaves_of(given) if isinstance(x, torch.SymFloat)]
        if not floats or any(x.reads_values for x in floats):
            raise
    plain = map_leaves(functools.partial(_plain_float, tracer), given)
    return tracer.dispatcher.call(op, map_leaves(tracer.lowered, plain))


def _plain_float(tracer: Tracer, x: Any) -> Any:
    return tracer.adopted_number(x).plain() if isinstance(x, torch.SymFloat) else x


def unlowered(tracer: Tracer, op: OpOverload, values: Any) -> Any:
    """After a fault, an op is lowered only to find out whether it has one too."""
    point, scratch = tracer.b.usual_point(), Dispatcher(Context(SizeEnv()), tracer.session.rules)

    def fixed(x: Any) -> Any:
        if isinstance(x, Tensor):
            return Ref(scratch.b.value(x.dtype, [evaluate(size, point) for size in x.shape]))
        return concrete(x, point)

    try:
        scratch.call(op, map_leaves(fixed, values))
    except Exception as error:
        raise Fault(error) from None
    return placeholders(tracer, op, values)


def placeholders(tracer: Tracer, op: OpOverload, values: Any) -> Any:
    """Tensors of the example's sizes stand in for an op's results, so that later faults are found too."""
    try:
        fakes = tracer.session.fakes.results(op, values, tracer.b.usual_point())
        if fakes is not None:
            like = map_leaves(lambda x: tracer.b.value(x.dtype, x.shape) if torch.is_tensor(x) else x, fakes)
            return refer_to_all(like)
    except Exception:
        pass
    tracer.memory.used_faults |= tracer.memory.faults.keys()
    raise Refusal(tracer.failure())
