"""One call of a module as a composite or a custom call."""

from collections.abc import Callable
from typing import Any

import torch

from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.signals import Refusal
from hlo_export.capture.tracing.tensors import Content
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.capture.tracing.watcher import paused
from hlo_export.errors import LoweringError, Unsupported
from lowering.aten.internals import outside_modes, pytree
from lowering.aten.user_ops.options import Request
from lowering.aten.user_ops.outlining import outline
from lowering.ir import obstacle_from


def _contents(tracer: Tracer, values: Any) -> list[Content]:
    return [tracer.traced(x).content for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)]


def call_as_user_op(
    tracer: Tracer, request: Request, module: torch.nn.Module, arguments: Any, run: Callable[[], Any]
) -> Any:
    """Return `run()`, whose new tensors are then the results of one op.

    Its operands are the tensors among `arguments`, then the module's parameters, then its buffers. The model
    sees the same objects as in eager, since only the values behind them change.
    """
    b = tracer.b
    with paused(), outside_modes():
        location = users_line(type(module).__name__)
        given = [content.ref for content in _contents(tracer, arguments)]
        held = [
            content.ref.read() for content in _contents(tracer, [*module.parameters(), *module.buffers()])
        ]
        outer = {ref: ref.read() for ref in given}
        writes = {ref: ref.writes for ref in given}
        start, started_at = len(b.graph.ops), tracer.tick()
        inner = {ref: b.boundary(value) for ref, value in outer.items()}
        for ref, value in inner.items():
            ref.stand_in(value)
    b.open_modules += 1
    try:
        result = run()
    finally:
        b.open_modules -= 1
        for ref, value in outer.items():
            if ref.writes == writes[ref]:
                ref.stand_in(value)
    with paused(), outside_modes():
        outputs = [content.ref for content in _contents(tracer, result) if content.created_at > started_at]
        outputs += [ref for ref in given if ref.writes != writes[ref]]
        outputs = list(dict.fromkeys(outputs))
        if not outputs or tracer.memory.faults:
            return result
        b.location = location
        try:
            inputs = [*map(inner.__getitem__, given), *held]
            values = outline(b, request.for_module(module), start, inputs, [ref.read() for ref in outputs])
        except Unsupported as error:
            raise Refusal(LoweringError([obstacle_from(error, location)])) from None
        for ref, value in zip(outputs, values, strict=True):
            ref.stand_in(value)
    return result
