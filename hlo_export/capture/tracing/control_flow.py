"""`torch.cond`, `while_loop`, `scan` and `map`, whose bodies are traced where they are called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.numbers import Bool
from hlo_export.capture.tracing.recording import without_gradient
from hlo_export.capture.tracing.signals import Refusal
from hlo_export.errors import LoweringError, Unsupported
from lowering.aten.control_flow import CONTROL_FLOW, FunctionDriver
from lowering.aten.internals import pytree
from lowering.aten.refs import Ref, map_leaves
from lowering.ir import obstacle_from

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


@unlogged
def call(tracer: Tracer, mode: AbstractContextManager[Any], op: Any, args: Any, kwargs: Any) -> Any:
    name = op.name()
    tracked: list[torch.Tensor] = []  # of its operands and of its bodies' results

    def for_model(value: Any) -> Any:
        return tracer.wrap(value) if isinstance(value, Ref) else tracer.number(value)

    def for_lowering(value: Any) -> Any:
        if not torch.is_tensor(value):
            return tracer.lowered(value)
        if is_recorded and value.requires_grad:
            tracked.append(value)
        return Ref(tracer.read(value))

    def run_body(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        arguments = map_leaves(for_model, list(arguments))
        with mode, tracer.session.watcher.watching():
            results = function(*arguments)
        tracer.b.location = location
        return pytree.tree_map(for_lowering, results)

    is_recorded = tracer.session.autograd.is_used and torch.is_grad_enabled()
    if (
        name == "cond"
        and (isinstance(args[0], Bool) or is_recorded)
        and not (tracer.exploration.example_only or tracer.b.in_region)
    ):
        # Each side is a path, so that what it needs of the sizes binds only there, and it has a gradient.
        test, if_true, if_false, operands = args
        with mode:
            return (if_true if test else if_false)(*operands)
    tracer.b.location = location = users_line(name)
    try:
        if name not in ("cond", "while_loop", "scan", "map_impl", "associative_scan"):
            raise Unsupported("it is no ATen op, and has no rule", "write it with other ops")
        driver = FunctionDriver(tracer.b, run_body)
        results = CONTROL_FLOW[name](driver, *map_leaves(for_lowering, [*args, *kwargs.values()]))
    except Unsupported as error:
        raise Refusal(LoweringError([obstacle_from(error, location)])) from None
    results = map_leaves(for_model, results)
    if tracked:
        results = map_leaves(lambda x: without_gradient(tracer, x, name, tracked), results)
    return driver.nested(results)
