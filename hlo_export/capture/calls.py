"""Calling `forward` along one path."""

from collections.abc import Callable
from typing import Any

import torch

from hlo_export.capture import backward, gradients, trees
from hlo_export.capture.assembly import Change, Outcome, input_values
from hlo_export.capture.declarations import Declaration
from hlo_export.capture.dependence import depends_on_values
from hlo_export.capture.internals import views_by_replay
from hlo_export.capture.places import PLAIN, name_of
from hlo_export.capture.roots import Root
from hlo_export.capture.scopes.submodules import call_joined
from hlo_export.capture.session import Session
from hlo_export.capture.snapshot import Contents, reachable
from hlo_export.capture.state import CallState, StatePlan
from hlo_export.capture.tracing import deferred, loans, rows
from hlo_export.capture.tracing.history import Step, memory_order
from hlo_export.capture.tracing.numbers import Int
from hlo_export.capture.tracing.path import Path
from hlo_export.capture.tracing.provisional import Provisional, give_up
from hlo_export.capture.tracing.signals import Refusal, Retrace
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.capture.tracing.unknown import Unknown
from hlo_export.errors import CaptureError
from lowering.aten.internals import SYMBOLIC_NUMBERS, pytree
from lowering.aten.refs import Ref
from lowering.ir import Tensor


class Caller:
    def __init__(self, model: Root, declared: Declaration, plan: StatePlan, session: Session) -> None:
        self.model = model
        self.declared = declared
        self.plan = plan
        self.session = session
        self.before_call: Callable[[Tracer], None] | None = None  # it may change what the model holds

    def trace(self, path: Path) -> Outcome:
        """Follow `path` to its end. Raises `Retrace` if some of the model's code had no hooks yet."""
        tracer = Tracer(path, self.session)
        try:
            return self._call(tracer)
        except Exception as error:
            path.end_probe(came_out=True)
            if path.provisional_lines and isinstance(error, TypeError):  # C code has met a stand-in
                give_up(tracer, path.provisional_lines)
            if tracer.memory.faults:  # what followed ran on made-up sizes
                raise Refusal(tracer.failure()) from None
            raise
        finally:
            self.session.snapshot.restore()
            if self.session.instrument_what_ran():
                raise Retrace

    def _call(self, tracer: Tracer) -> Outcome:
        b = tracer.b
        inputs = input_values(b, self.declared.leaves, self.declared.shapes)
        held = CallState(tracer, self.plan)
        variables = self.plan.variables.load(tracer)
        if self.before_call is not None:
            self.before_call(tracer)
        leaves = [_argument(tracer, *pair) for pair in zip(inputs, self.declared.leaves, strict=True)]
        refs = {i: x.content.ref for i, x in enumerate(leaves) if isinstance(x, Traced)}
        tracer.log("input", (), leaves)
        if b.exploration.joins_paths:
            tracer.call_module = call_joined(self.model, tracer)
        result = call_forward(self.model, tracer, *self.declared.call(leaves))
        b.end_probe()
        loans.take_writes(tracer)
        tracer.log("return", trees.leaves(result), ())
        result = rows.for_output(tracer, result) if tracer.has_rows else result
        outputs, structure = trees.flatten(_with_plain_sizes(result))
        try:
            tracer.memory.used_faults.update(*(x.content.faults for x in outputs if isinstance(x, Traced)))
            values = [_result(tracer, x) for x in outputs]
            state, changes = held.finish()
            state |= self.plan.variables.store(tracer, variables)
        except CaptureError as error:
            raise Refusal(error) from None
        if self.session.autograd.is_used:
            tracer.recording.check_state(self.plan, state, self._kept())
        if tracer.memory.used_faults:
            raise Refusal(tracer.failure())
        for route in (route for route in changes if route[-1:] == (gradients.HOOK_COUNT,)):
            reason = f"each call adds a hook to {name_of(route)}, or removes one"
            raise Refusal(CaptureError(f"{reason}\n  fix: register it once, before the export"))
        for route in changes.keys() & self.plan.refused.keys():
            raise Refusal(self.plan.refused[route])
        if b.draws and tracer.generators.is_seeded(torch.default_generator):
            reason = (
                "the model draws random numbers, and then leaves a seed that the next call would draw from"
            )
            raise Refusal(CaptureError(f"{reason}\n  fix: seed it inside torch.random.fork_rng()"))
        b.exploration.note_path(b.progress.guards)
        for i, ref in refs.items():
            if leaves[i].content.ref is not ref or ref.read().shape != inputs[i].shape:
                reason = (
                    "the model changes the shape or the memory of an input in place, which no artifact can"
                )
                raise Refusal(
                    CaptureError(f"{reason}\n  fix: make a new tensor, as x.t() does and x.t_() does not")
                )
        written = {i: ref.read() for i, ref in refs.items() if ref.written}
        described = {route: self._described(tracer, value) for route, value in changes.items()}
        progress = b.progress
        return Outcome(
            b,
            inputs,
            values,
            structure,
            state,
            written,
            progress.when,
            progress.is_merged,
            progress.checked,
            described,
        )

    def _kept(self) -> list[Any]:
        """Return what is now in the places of the state."""
        snapshot = self.session.snapshot
        carried = [snapshot.at(route) for route in self.plan.variables.routes]
        return [*map(snapshot.current, self.plan.names), *pytree.tree_leaves(carried)]

    def _described(self, tracer: Tracer, value: Any) -> Change:
        found = list(reachable(value, self.session.snapshot))
        for each in found:
            if isinstance(each, Provisional) and each.kind is not None:  # an array may be a cache
                each.read()
        is_table = isinstance(value, Contents) and isinstance(value.value, dict)
        in_keys = deferred.nested_members(list(value.value)) if is_table else ()
        keys = [x for x in in_keys if isinstance(x, Int) and x.size.is_Symbol]  # which an entry may depend on
        is_fed = any(isinstance(x, Unknown) for x in found) or depends_on_values(tracer, found, given=keys)
        unwritten = [x for x in found if not (isinstance(x, Traced) and x.content.ref.root.written)]
        is_workspace = is_fed and len(unwritten) < len(found) and not depends_on_values(tracer, unwritten)
        plain = tuple(x for x in found if type(x) in PLAIN and not tracer.texts.is_unresolved(x))
        return Change(value, is_fed, is_workspace, plain)


def call_forward(model: Root, tracer: Tracer, args: Any, kwargs: Any) -> Any:
    """Call the model. The frames below this one are the model's; see `frames.ENTRY`."""
    with (
        torch.set_grad_enabled(tracer.session.autograd.is_on),
        backward.intercepted(tracer.recording.run_backward),
        views_by_replay(True),
        tracer.active(),
    ):
        return tracer.run_model_code(lambda: model(*args, **kwargs))


def _argument(tracer: Tracer, value: Any, example: Any) -> Any:
    if not isinstance(value, Tensor):
        return tracer.number(value)
    step = Step(value.dtype, value.shape, order=memory_order(example))
    x = tracer.wrap(Ref(value), step, example.device)
    return x.requires_grad_(example.requires_grad and tracer.session.autograd.is_used)


def _with_plain_sizes(result: Any) -> Any:
    leaves, structure = trees.flatten(result)
    if not any(isinstance(x, torch.Size) for x in leaves):
        return result
    return pytree.tree_unflatten([tuple(x) if isinstance(x, torch.Size) else x for x in leaves], structure)


def _result(tracer: Tracer, leaf: Any) -> Any:
    if isinstance(leaf, Unknown):
        leaf.read()
    if isinstance(leaf, torch.Tensor):
        return tracer.read(leaf)
    if isinstance(leaf, str):
        return deferred.settled(tracer, leaf)
    if isinstance(leaf, (*SYMBOLIC_NUMBERS, bool, int, float, type(None))):
        return tracer.lowered(leaf)
    raise CaptureError(
        f"the model returns a {type(leaf).__name__}, which is no tensor, number or known container\n"
        "  fix: return its tensors, make it a dataclass, or register its class with pytree"
    )
