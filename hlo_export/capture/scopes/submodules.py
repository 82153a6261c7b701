"""Joining the paths through a submodule where it returns, so that those of many layers do not multiply.

A submodule whose paths cannot be joined is traced as part of its caller.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hlo_export.capture.internals import MODULE_CALL, run_hooks_of_failure
from hlo_export.capture.patches import Patches
from hlo_export.capture.scopes.scope import Ending, Scope, Unlike
from hlo_export.capture.snapshot import Snapshot
from hlo_export.capture.tracing.signals import CannotJoin, running
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.capture.tracing.user_ops import call_as_user_op
from hlo_export.capture.tracing.watcher import paused


def patch(patches: Patches) -> None:
    """Let a trace take over the calls of submodules, by setting `Tracer.call_module`."""
    original = getattr(torch.nn.Module, MODULE_CALL)

    @functools.cache
    def layer_names(snapshot: Snapshot) -> dict[int, str]:
        with paused():
            return {id(module): name for name, module in snapshot.named_modules()}

    def run(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        tracer, outer = running.tracer, running.layer
        try:
            if tracer is not None:
                running.layer = layer_names(tracer.session.snapshot).get(id(module), outer)
            if tracer is not None and (request := tracer.dispatcher.user_ops.of_module(module)):
                plainly = functools.partial(original, module, *args, **kwargs)
                return call_as_user_op(tracer, request, module, (args, kwargs), plainly)
            return original(module, *args, **kwargs)
        except Exception:
            run_hooks_of_failure(module, args, kwargs)
            raise
        finally:
            running.layer = outer

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        tracer = running.tracer
        if tracer is None or tracer.call_module is None:
            return run(module, *args, **kwargs)
        return tracer.call_module(module, functools.partial(run, module, *args, **kwargs))

    patches.set(torch.nn.Module, MODULE_CALL, call)


def call_joined(model: Callable[..., Any], tracer: Tracer) -> Callable[..., Any]:
    """Return a `Tracer.call_module` that joins the paths through each submodule of `model`."""

    def call(module: torch.nn.Module, run: functools.partial[Any]) -> Any:
        # The next trace makes a new module again, so the id of that says nothing.
        if module is model or not (tracer.session.snapshot.has(module) and tracer.can_join(id(module))):
            return run()
        with paused():
            result, error = call_in_scope(tracer, module, run)
        if error is not None:
            raise error
        return result

    return call


def call_in_scope(tracer: Tracer, module: torch.nn.Module, run: functools.partial[Any]) -> Ending:
    """The frames below this one are the scope's; see `frames.scope_lines`."""
    runs = Scope(tracer, id(module), (run.args, run.keywords)).joined()
    try:
        next(runs)
        while True:
            try:
                with tracer.session.watcher.watching():
                    ending = Ending(run())
            except BaseException as error:
                ending = Ending(error=error)
            runs.send(ending)
    except StopIteration as stop:
        return stop.value
    except Unlike:
        raise CannotJoin(id(module)) from None
