"""PyTorch's autograd, run on the stand-ins. The ops of its backward pass are lowered like any others.

It records on the model's own weights, so hooks, custom functions and optimisers find the tensors that they
know. The snapshot takes back what that leaves on them.

Autograd takes apart ops that have rules as they are, so a call goes through it only if an argument needs a
gradient. That hides two things from it: the views that other calls make, and which reshapes are copies. They
matter only after a write, and a model that makes one is traced again with both shown.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from hlo_export.capture import backward, gradients
from hlo_export.capture.dependence import origins
from hlo_export.capture.internals import below_autograd, is_view_of_another
from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.own_gradients import differentiable
from hlo_export.capture.tracing.signals import NewState, Refusal
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.errors import CaptureError
from lowering.aten.refs import Ref, leaves_of
from lowering.ir import Location, Tensor

if TYPE_CHECKING:
    from hlo_export.capture.state import StatePlan
    from hlo_export.capture.tracing.tracer import Tracer

_MAY_COPY = frozenset({"reshape", "reshape_as", "flatten", "ravel", "contiguous"})
_LEAVE_THE_GRAPH = frozenset({"detach", "detach_", "__get__"})


class Recording:
    """Autograd during one trace."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._use = tracer.session.autograd
        self._unseen: set[Ref] = set()  # memory with views that autograd does not know of
        self._guessed: set[Ref] = set()  # memory before and after a call that may or may not copy
        self._operands: set[Tensor] = set()  # the inputs and the state that were not detached first
        self._losses: list[Traced] = []
        self._line = Location()  # of the last backward pass

    def call(self, func: Any, run: Callable[..., Any], args: Any, leaves: Sequence[Any]) -> Any:
        """Return `run(*args)`, a call of PyTorch's `func` with these `leaves` among its arguments."""
        is_on = torch.is_grad_enabled()
        if not self._use.is_used:  # only `torch.func` can ask for a gradient
            is_tracked = is_on and any(isinstance(x, Traced) and x.requires_grad for x in leaves)
            with below_autograd(not is_tracked):
                return run(*args)
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "__get__" or any(func is each for each in backward.STARTS):
            return run(*args)
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        is_tracked = is_on and (self._use.writes_views or any(x.requires_grad for x in tensors))
        may_copy = is_tracked and name in _MAY_COPY and bool(args) and not self._is_dense(args[0])
        roots = {ref.root: ref.writes for ref in map(self._ref, tensors) if ref}
        if is_on and name not in _LEAVE_THE_GRAPH:
            self._operands.update(value for root in roots if (value := root.read()).op is None)
        if may_copy and (self._copies(run, args) if self._use.writes_views else name == "contiguous"):
            args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
        if is_tracked:
            run = differentiable(self._tracer, name, run, leaves)
        with below_autograd(not is_tracked):
            result = run(*args)
        if not self._use.writes_views:
            written = {root for root, count in roots.items() if root.writes != count}
            if written & self._guessed or (is_tracked and written & self._unseen):
                self._use.writes_views = True
                raise NewState
            refs = [x.content.ref for x in leaves_of(result) if isinstance(x, Traced)]
            if may_copy:
                self._guessed.update(roots, (ref.root for ref in refs))
            elif is_on and not is_tracked and name not in _LEAVE_THE_GRAPH:
                self._unseen.update(ref.root for ref in refs if ref.parent)
        if tensors and result is self._tracer.memory.stand_ins.get(id(tensors[0]), (None, tensors))[1]:
            return tensors[0]  # as `weight.to(dtype)` does, and only the weight itself has a gradient
        return result

    def _ref(self, x: torch.Tensor) -> Ref | None:
        """`torch.func` has wrappers of its own, and a weight has no stand-in before its first op."""
        if isinstance(x, Traced):
            return x.content.ref
        is_held = self._tracer.session.snapshot.has(x) and not x.requires_grad
        return self._tracer.traced(x).content.ref if is_held and type(x) is torch.Tensor else None

    def _is_dense(self, x: torch.Tensor) -> bool:
        """Autograd sees the true layout of a real tensor."""
        return not isinstance(x, Traced) or x.content.step.is_dense

    def _copies(self, run: Callable[..., Any], args: Any) -> bool:
        with below_autograd(True):
            result = run(*args)
        return result is not args[0] and not self._tracer.is_view(result)

    @unlogged
    def run_backward(self, request: backward.Pass) -> Any:
        tracer, use = self._tracer, self._use
        if not use.is_used:
            use.is_used = use.is_on = True
            raise NewState
        if tracer.b.in_region and request.accumulates:
            raise tracer.b.refusal("a loop or branch calls backward()", "use torch.autograd.grad there")
        self._line = users_line()
        self._losses += [x for x in request.outputs if isinstance(x, Traced)]
        leaves = request.leaves()
        for x in leaves:
            if not isinstance(x, Traced) and not tracer.session.snapshot.has(x):
                reason = "backward() reaches a tensor that is not the model's own"
                raise tracer.b.refusal(reason, "keep it in an attribute, or use torch.autograd.grad")
            own_gradient(tracer, x)
        with tracer.showing_functions():  # for the hooks, and the `backward` of a custom function
            result = request.run()
        for x in leaves:
            # Autograd keeps a dense gradient without copying it, and every stand-in looks dense.
            if isinstance(gradient := gradients.entries_of(x)[gradients.GRAD], Traced):
                gradient.content.ref.detach()
        return result

    def check_state(self, plan: StatePlan, state: Mapping[str, Tensor], kept: Iterable[Any]) -> None:
        """State travels by value, so a backward pass cannot go on into an earlier call.

        `state` has its new values, which are among the tensors that the model has `kept`.
        """
        tracer = self._tracer
        if not state:
            return
        attached = {tracer.read(x) for x in kept if isinstance(x, torch.Tensor) and x.grad_fn is not None}
        plan.attached.update(name for name, value in state.items() if value in attached)
        reached = self._operands.intersection(origins(tracer, self._losses))
        parameters = [x for x in tracer.b.main.parameters if x is not tracer.b.seed][-len(state) :]
        plan.passed.update(name for name, value in zip(state, parameters, strict=True) if value in reached)
        for name in sorted(plan.attached & plan.passed):
            lines = [f"a backward pass would go through {name} into an earlier call", *self._line.excerpt()]
            raise Refusal(CaptureError("\n  ".join([*lines, f"fix: keep {name}.detach() between calls"])))


def own_gradient(tracer: Tracer, x: torch.Tensor) -> Any:
    """Return `x.grad`. One from before the export is first replaced by a copy, which the call may write."""
    gradient = gradients.entries_of(x)[gradients.GRAD]
    if (
        type(gradient) is not torch.Tensor
        or is_view_of_another(gradient)
        or tracer.session.snapshot.has(gradient)
    ):
        return gradient
    gradients.assign(x, gradients.GRAD, copy := tracer.apply(torch.ops.aten.clone.default, gradient))
    return copy


def without_gradient(tracer: Tracer, x: Any, op: str, operands: Sequence[torch.Tensor]) -> Any:
    """Return `x`, the result of an op that autograd did not see. A backward pass through it is refused."""

    class Unseen(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, *slopes: torch.Tensor) -> Any:
            raise tracer.b.refusal(
                f"{op} has no gradient here", "write it as a Python loop of a fixed length"
            )

    return Unseen.apply(x, *operands) if torch.is_tensor(x) and x.is_floating_point() else x
