"""Which of a model's tensors carry over from one call to the next."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hlo_export.capture.dependence import depends_on_values
from hlo_export.capture.places import Route, leads_through
from hlo_export.capture.records import Record
from hlo_export.capture.snapshot import Contents, Snapshot
from hlo_export.capture.stored import StoredTensors
from hlo_export.capture.tracing import memoised
from hlo_export.capture.tracing.frames import is_the_users, users_line
from hlo_export.capture.tracing.history import Step, memory_order
from hlo_export.capture.tracing.signals import NewState, Refusal
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.capture.variables import Variables
from hlo_export.errors import CaptureError, ExportError
from lowering.aten.internals import outside_modes
from lowering.aten.refs import Ref
from lowering.ir import Tensor
from shape_inference import all_of, eq


@dataclass
class StatePlan:
    """What the paths so far have shown of the model's state. Tensors go by name."""

    snapshot: Snapshot
    stored: StoredTensors
    variables: Variables
    state: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)  # those of the state that some path changes in place
    used: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)  # those of the state that are replaced, not written
    others: set[str] = field(default_factory=set)  # replaced, and left to `later_calls.py` as any change is
    refused: dict[Route, CaptureError] = field(default_factory=dict)  # places that no path may change
    twins: dict[str, str] = field(default_factory=dict)  # a name that some call leaves on the same memory
    exposed: set[str] = field(default_factory=set)  # those that an ExportedProgram reads too
    attached: set[str] = field(default_factory=set)  # those that keep the autograd graph of a call
    passed: set[str] = field(default_factory=set)  # those that a backward pass would go on from
    _first_values: dict[str, np.ndarray] = field(default_factory=dict)

    def share_with(self, other: Record) -> None:
        """Take in what the graph of an ExportedProgram does to the same tensors."""
        for name in other.used:
            if (own := self.stored.owner(other.values[name][0])) is not None:
                self.exposed.add(own)
                if name in other.written:
                    self.written.add(own)
                    self.state.add(own)

    def first_value(self, name: str) -> np.ndarray:
        """Return a copy of a tensor as the export found it."""
        if name not in self._first_values:
            self._first_values[name] = self.stored.initial(self.stored.tensors[name])
        return self._first_values[name]

    def outline(self) -> Hashable:
        """Return what paths must agree in, to have the same state."""
        return frozenset(self.state), frozenset(self.assigned), self.variables, self.variables.revision

    def carry(self, routes: Sequence[Route]) -> None:
        """Make these places the variables. Their tensors then reach the model only as those."""
        self.variables = Variables(self.snapshot, routes)
        for name in list(self.written):
            if any(leads_through(self.snapshot.route_of(name), route) for route in routes):
                self.written.remove(name)
        self.state = self.written | self.assigned

    @property
    def names(self) -> list[str]:
        return [name for name in self.stored.tensors if name in self.state]

    @functools.cached_property
    def aliases(self) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for name, x in self.stored.tensors.items():
            found.setdefault(id(x), []).append(name)
        return found


class CallState:
    """The model's tensors during one call of `forward`. The real ones are never written."""

    def __init__(self, tracer: Tracer, plan: StatePlan) -> None:
        self._tracer = tracer
        self._plan = plan
        self._snapshot = plan.snapshot
        tensors = plan.stored.tensors
        self._parameters = {
            name: tracer.b.parameter(tensors[name].dtype, tensors[name].shape) for name in plan.names
        }
        self._own: dict[str, Ref] = {}
        tracer.stored = self.traced
        for name in plan.names:
            x = tensors[name]
            is_shared = len(plan.aliases[id(x)]) > 1 or plan.stored.owner(x) != name
            if is_shared and name in plan.assigned:  # it is about to part from the others
                self._own[name] = Ref(self._parameters[name])
                self._snapshot.put(
                    self._snapshot.route_of(name), tracer.wrap(self._own[name], device=x.device)
                )

    def traced(self, x: torch.Tensor) -> Traced:
        tracer = self._tracer
        if id(x) not in tracer.memory.stand_ins:
            with outside_modes(), tracer.b.outermost():
                try:
                    stand_in = self._from_real(x.left_over() if isinstance(x, Traced) else x)
                except ExportError as error:
                    raise Refusal(error) from None
            tracer.memory.stand_ins[id(x)] = x, stand_in
        return tracer.memory.stand_ins[id(x)][1]

    def _from_real(self, x: torch.Tensor) -> Traced:
        tracer = self._tracer
        name = self._plan.stored.owner(x)
        ref = tracer.memory.held.get(name or "")
        if ref is None:
            if name in self._parameters and name not in self._own:
                ref = Ref(self._parameters[name])
            else:
                ref = Ref(self._plan.stored.constant(tracer.b, x))
                tracer.history.know(ref.read(), x)
            if name is None:
                if tracer.session.is_left_over(x) and is_the_users(users_line().file):
                    reason = "the model reads a tensor that an earlier call left where it cannot be carried"
                    raise tracer.b.refusal(reason, "keep it in a buffer or an attribute of a module")
                tracer.memory.strays.append(ref)
            else:
                tracer.memory.held[name] = ref
                self._plan.used.add(name)
        step = Step(x.dtype, tuple(x.shape), order=memory_order(x))
        return tracer.wrap(ref, step, x.device, created_at=0)

    def finish(self) -> tuple[dict[str, Tensor], dict[Route, Any]]:
        """Return the new state, and the call's other changes. Raises `NewState` if the plan has changed."""
        plan, memory = self._plan, self._tracer.memory
        before = set(plan.state), set(plan.assigned), set(plan.others)
        written = {name for name, ref in memory.held.items() if ref.written}
        plan.stored.keep_apart(written | plan.written, sorted(plan.used))
        if any(ref.written for ref in memory.strays):
            raise CaptureError(
                "the model changes a tensor that is not its own\n  fix: keep it in a buffer or an attribute"
            )
        memoised.check_unchanged(self._tracer)
        changes = self._snapshot.changes()
        self._check_arrays(changes)
        carried = plan.variables.routes
        changes = {
            route: x
            for route, x in changes.items()
            if not any(leads_through(route, each) for each in carried)
        }
        replaced = self._replaced(has_changes=bool(changes))
        for name in plan.stored.tensors.keys() - (replaced.keys() & plan.others):
            changes.pop(self._snapshot.route_of(name), None)
        for name, value in replaced.items():
            if not self._is_state(name, value, replaced, changes):
                plan.others.add(name)
        plan.assigned = (plan.assigned | replaced.keys()) - plan.others
        plan.written |= written
        plan.state = plan.written | plan.assigned
        if (plan.state, plan.assigned) != before[:2]:
            raise NewState
        for name in replaced.keys() & (plan.others - before[2]):
            route = self._snapshot.route_of(name)
            if not any(leads_through(route, each) for each in (*changes, *carried)):
                changes[route] = self._snapshot.at(route)
        self._check_sharing()
        return {name: self._new_value(name) for name in plan.names}, changes

    def _check_arrays(self, changes: Mapping[Route, Any]) -> None:
        """A write to a NumPy array of the model's does not show in a tensor on the same memory."""
        arrays = [self._snapshot.at(route) for route, value in changes.items() if isinstance(value, Contents)]
        for name in self._tracer.memory.held if arrays else ():
            array = self._snapshot.array_under(self._plan.stored.tensors[name])
            if array is not None and any(array is each for each in arrays):
                raise CaptureError(
                    f"the model changes {name} through a NumPy array\n  fix: change the tensor itself"
                )

    def _is_state(self, name: str, value: Any, replaced: Collection[str], changes: Collection[Route]) -> bool:
        """A tensor of sizes alone, beside other changes, is most likely a cache with its key."""
        route = self._snapshot.route_of(name)
        if any(leads_through(route, each) for each in (*changes, *self._plan.variables.routes)):
            return False
        if not self._fits(name, value):
            return False
        if name in self._plan.written:
            return True
        return not changes or depends_on_values(self._tracer, [value], weights=replaced)

    def _replaced(self, has_changes: bool) -> dict[str, Traced | None]:
        """Return the tensor that is now in the place of each, where that is another."""
        found: dict[str, Traced | None] = {}
        for name, old in self._plan.stored.tensors.items():
            new = self._snapshot.current(name) if has_changes else old
            if new is old and id(old) not in self._tracer.memory.stand_ins:
                continue
            if not isinstance(new, torch.Tensor):
                found[name] = None
                continue
            ref = self._tracer.traced(new).content.ref
            self.traced(old)
            own = self._own.get(name) or self._tracer.memory.held[str(self._plan.stored.owner(old))]
            if ref is not own and not (ref.root is own and ref.read() is own.read()):
                found[name] = self._tracer.traced(new)
        return found

    def _fits(self, name: str, x: Traced | None) -> bool:
        old = self._plan.stored.tensors[name]
        if x is None or (x.dtype, x.ndim) != (old.dtype, old.ndim):
            return False
        return self._tracer.b.domain.proves(all_of(*map(eq, x.content.step.shape, old.shape)))

    def _new_value(self, name: str) -> Tensor:
        plan = self._plan
        x = plan.stored.tensors[name] if name in plan.others else self._snapshot.current(name)
        return self._tracer.b.apply("reshape", [self._tracer.read(x)], shape=self._parameters[name].shape)

    def _check_sharing(self) -> None:
        """State travels by value, so two names for one tensor stay alike only if no call writes to it."""
        plan, tracer = self._plan, self._tracer
        owners: dict[Ref, str] = {}
        for name, ref in tracer.memory.held.items():
            if name not in plan.assigned and name not in plan.others:
                owners[ref.root] = name
        plan.variables.note_lenders(tracer, owners, plan.written)
        for name in (name for name in plan.names if name in plan.assigned):
            other = owners.setdefault(tracer.traced(self._snapshot.current(name)).content.ref.root, name)
            if other != name:
                plan.twins |= {name: other, other: name}
        written = [*sorted(plan.written), *(name for name, ref in self._own.items() if ref.written)]
        for name in written:
            if name in plan.twins or name in self._own:
                others = [plan.twins.get(name, name), *plan.aliases[id(plan.stored.tensors[name])]]
                other = next((each for each in others if each != name), "another")
                raise CaptureError(f"the model changes {name}, which shares memory with {other}; clone one")
