"""The two places where PyTorch hands a call to the tracer: each public function, and each op below it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from hlo_export.capture import backward
from hlo_export.capture.internals import HigherOrderOperator
from hlo_export.capture.tracing import control_flow, plain_numbers, sparse
from hlo_export.capture.tracing.batching import flex_attention
from hlo_export.capture.tracing.call_log import ANY, Formula, Recorder, TensorUse
from hlo_export.capture.tracing.functions import SUBSTITUTES
from hlo_export.capture.tracing.handlers import InvalidArguments, eager_error
from hlo_export.capture.tracing.internals import CUSTOM_FUNCTION
from hlo_export.capture.tracing.numbers import Float, Int
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.unknown import Unknown
from hlo_export.capture.tracing.watcher import paused
from lowering.aten.internals import SYMBOLIC_NUMBERS, OpOverload, TorchDispatchMode
from lowering.aten.refs import leaves_of, map_leaves
from lowering.aten.registry import aten
from lowering.aten.rules.linalg.solvers import FACTORISE_BY_LAYOUT

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


class Ops(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.to.dtype and not isinstance(args[0], torch.Tensor):  # as `torch.vmap` casts a number
            op, args, kwargs = aten.scalar_tensor.default, args[:1], {"dtype": args[1]}
        if op.namespace == "profiler" or op is aten._has_compatible_shallow_copy_type.default:
            return op(*args, **(kwargs or {}))
        with paused():  # a backward pass is not inside one of `Functions`
            if op in FACTORISE_BY_LAYOUT and not isinstance(args[0], Traced) and not args[0].is_contiguous():
                args = (self._tracer.apply(aten.transpose.int, args[0], -1, -2),)  # stand-ins all look dense
            return self._tracer.apply(op, *args, **(kwargs or {}))


class Functions(torch.overrides.TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = self._tracer
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator) and func.name() != CUSTOM_FUNCTION:
            return self._higher_order(func, args, kwargs)
        with paused():
            leaves = leaves_of((args, kwargs))
            if (unknown := next((x for x in leaves if isinstance(x, Unknown)), None)) is not None:
                return unknown.passed_to(func, kwargs, args)
            arguments = tracer.recorder.all_described(leaves)
            try:
                result = self._call(func, args, kwargs, leaves)
            except InvalidArguments as failure:
                if not failure.may_be_caught:
                    raise
                raise self._as_in_eager(failure, func, (args, kwargs)) from None
            if any(func is each for each in backward.STARTS):
                return result
            if (call := tracer.recorder.call(getattr(func, "__name__", ""), arguments, result)) is not None:
                tracer.b.progress.log.append(call)
        return result

    def _higher_order(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.name() == "flex_attention":
            with self:
                return flex_attention(*args, **kwargs)
        return control_flow.call(self._tracer, self, op, args, kwargs)

    def _call(self, func: Any, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        tracer = self._tracer

        def run(*args: Any) -> Any:
            if sparse.is_involved(func, leaves):
                return sparse.call(tracer, func, args, kwargs)
            result = SUBSTITUTES[func](tracer, *args, **kwargs) if func in SUBSTITUTES else NotImplemented
            return plain_numbers.call(tracer, func, args, kwargs) if result is NotImplemented else result

        result = tracer.recording.call(func, run, args, leaves)
        return tracer.adopted_number(result) if type(result) in SYMBOLIC_NUMBERS else result

    def _as_in_eager(self, failure: InvalidArguments, func: Any, arguments: Any) -> BaseException:
        """Return the error that the model's handler must see, which PyTorch itself is asked for."""
        tracer = self._tracer

        def lowered(x: Any) -> Any:
            if isinstance(x, slice):
                return slice(*map(lowered, (x.start, x.stop, x.step)))
            return tracer.read(x) if isinstance(x, torch.Tensor) else tracer.lowered(x)

        error = eager_error(func, map_leaves(lowered, arguments), tracer.b.smallest_point())
        if error is not None:
            return error
        reason = f"the model may catch this op's error, and it is not known which that is: {failure.reason}"
        return tracer.b.refusal(reason, "test for that case with an `if`")


class TraceRecorder(Recorder):
    """Describes the calls of a trace, for its log."""

    def __init__(self, tracer: Tracer, held: Any) -> None:
        super().__init__(held)
        self._tracer = tracer

    def identity(self, x: torch.Tensor) -> Any:
        """A real tensor that the model does not hold may be another object in each run."""
        return None

    def described(self, value: Any) -> Any:
        if isinstance(value, Traced):
            if value.content.tracer is not self._tracer:
                return ANY
            step = value.content.step
            return TensorUse(step.serial, step.dtype, step.shape)
        if isinstance(value, Int):
            return value.size
        if type(value) is Float and not value.reads_values:
            return Formula(value.at)
        return ANY if self._tracer.texts.is_unresolved(value) else super().described(value)
