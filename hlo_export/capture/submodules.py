"""Joining the paths through a submodule where it returns, so that those of many layers do not multiply.

That is right only if the rest of the model cannot tell which path was taken, other than by tensors and ints,
which can be merged. A submodule that fails this is traced as part of its caller.
"""

import collections
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hlo_export.capture.internals import GLOBAL_HOOKS, MODULE_CALL, run_hooks_of_failure
from hlo_export.capture.joining import Joined, join
from hlo_export.capture.leaves import Leaf, all_leaves
from hlo_export.capture.patches import Patches
from hlo_export.capture.places import Route
from hlo_export.capture.snapshot import Snapshot
from hlo_export.capture.tracing.call_log import Choice
from hlo_export.capture.tracing.guards import MOST_PATHS, Guard
from hlo_export.capture.tracing.history import Step
from hlo_export.capture.tracing.numbers import Int
from hlo_export.capture.tracing.signals import CannotJoin, Refusal, running
from hlo_export.capture.tracing.tensors import Content, Traced
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.capture.tracing.user_ops import call_as_user_op
from hlo_export.capture.tracing.watcher import paused
from lowering.aten.internals import outside_modes, pytree
from lowering.aten.refs import Ref
from lowering.aten.user_ops.marks import has_open_marks
from lowering.ir import Graph
from lowering.passes.branches.guarded import Guarded

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


def patch(patches: Patches) -> None:
    """Let a trace take over the calls of submodules, by setting `Tracer.call_module`."""
    original = getattr(torch.nn.Module, MODULE_CALL)

    def run(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        tracer = running.tracer
        try:
            if tracer is not None and (request := tracer.dispatcher.user_ops.of_module(module)):
                plainly = functools.partial(original, module, *args, **kwargs)
                return call_as_user_op(tracer, request, module, (args, kwargs), plainly)
            return original(module, *args, **kwargs)
        except Exception:
            run_hooks_of_failure(module, args, kwargs)
            raise

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        tracer = running.tracer
        if tracer is None or tracer.call_module is None:
            return run(module, *args, **kwargs)
        return tracer.call_module(module, functools.partial(run, module, *args, **kwargs))

    patches.set(torch.nn.Module, MODULE_CALL, call)


def call_joined(model: Callable[..., Any], tracer: Tracer) -> Callable[..., Any]:
    """Return a `Tracer.call_module` that joins the paths through each submodule of `model`."""

    def call(module: torch.nn.Module, run: functools.partial[Any]) -> Any:
        if module is model or id(module) in tracer.exploration.unjoinable:
            return run()
        if not tracer.session.snapshot.has(module):  # the next trace makes another, so its id says nothing
            return run()
        if tracer.b.in_region or torch.is_grad_enabled():
            return run()
        if tracer.b.open_modules or has_open_marks(tracer.b):  # a composite's body is one path
            return run()
        with paused():
            return _Call(tracer, module, run).result()

    return call


@dataclasses.dataclass
class _Exit:
    """What one path hands to the rest of the model: its result, then the attributes that it assigned."""

    structure: Any
    leaves: list[Any]
    graph: Guarded  # with a result for each tensor among the leaves, and a number for each int


class _Call:
    def __init__(self, tracer: Tracer, module: torch.nn.Module, run: functools.partial[Any]) -> None:
        self._tracer = tracer
        self._b = tracer.b
        self._module = id(module)
        self._run = run
        reach = run.args, run.keywords, GLOBAL_HOOKS, list(contextvars.copy_context().values())
        self._snapshot = Snapshot(reach, within=tracer.session.snapshot, with_libraries=False)
        self._checkpoint = tracer.checkpoint()
        self._caller = dataclasses.replace(self._b.progress)
        self._first_constraint = len(self._b.progress.constraints)
        self._started_at = tracer.tick()
        self._places: list[Route] = []  # that any path assigns

    def result(self) -> Any:
        first, result = self._trace(())
        if not first.guards:
            self._b.leave_submodule(self._caller)
            return result
        while True:
            places = len(self._places)
            leaves = all_leaves(functools.partial(self._leaf, first), MOST_PATHS)
            if len(self._places) == places:
                break
            first, _ = self._trace(())  # each path must hand over all the places that any assigns
        return self._joined(leaves)

    def _leaf(self, first: Leaf, prefix: Sequence[Guard]) -> Leaf:
        return self._trace(prefix)[0] if prefix else first

    def _joined(self, leaves: Sequence[Leaf]) -> Any:
        exits: list[_Exit] = [leaf.outcome for leaf in leaves if leaf.outcome]
        if not exits:
            raise CannotJoin(self._module, with_callers=True)
        if any(each.structure != exits[0].structure for each in exits):
            raise CannotJoin(self._module)
        columns = list(zip(*(each.leaves for each in exits), strict=True))
        if not all(map(self._are_alike, columns)):
            raise CannotJoin(self._module)
        joined = join(leaves, lambda outcome: outcome.graph)
        assert joined is not None
        self._b.adopt(joined.guarded, joined.constraints, joined.checked)
        self._b.progress.log.append(Choice([leaf.log for leaf in leaves]))
        with outside_modes():
            result, assigned = pytree.tree_unflatten(self._merged(columns, joined), exits[0].structure)
        for place, value in zip(self._places, assigned, strict=True):
            self._snapshot.put(place, value)
        return result

    def _trace(self, prefix: Sequence[Guard]) -> tuple[Leaf, Any]:
        """Return the end of one path, and its result. If it has guards, all that it did is taken back."""
        tracer, b = self._tracer, self._b
        faults, draws = len(tracer.memory.faults), b.draws
        result, failure, writes_outside = self._attempt(prefix)
        has_faults = len(tracer.memory.faults) > faults
        if failure is not None and has_faults:
            failure = Refusal(tracer.failure())
        leaf = Leaf.at_end_of(b, None, failure)
        if not leaf.guards:
            return leaf, result
        if b.draws != draws or (failure is None and has_faults):
            raise CannotJoin(self._module, with_callers=True)
        places = [] if failure else self._snapshot.assigned()
        if writes_outside or places is None or has_open_marks(b):
            raise CannotJoin(self._module)
        self._places += [place for place in places if place not in self._places]
        leaf.constraints = leaf.constraints[self._first_constraint :]
        if failure is None:
            with outside_modes():
                leaf.outcome = self._exit(result)
            b.exploration.note_path(b.all_guards)
        self._snapshot.restore()
        tracer.restore(self._checkpoint)
        return leaf, None

    def _attempt(self, prefix: Sequence[Guard]) -> tuple[Any, Exception | Refusal | None, bool]:
        """Run the submodule. Return its result or error, and whether it wrote to a tensor from outside."""
        tracer, b = self._tracer, self._b
        oldest_write, tracer.oldest_write = tracer.oldest_write, self._started_at
        was_tentative, b.is_tentative = b.is_tentative, True
        result = failure = None
        b.start_submodule(prefix)
        try:
            with tracer.session.watcher.watching():
                result = tracer.run_model_code(self._run)
        except (Exception, Refusal) as raised:
            if not b.progress.guards or b.probe is not None:
                b.leave_submodule(self._caller)
                raise
            # Only the whole model shows whether that is the end.
            if b.has_example or (isinstance(raised, Exception) and b.exploration.handlers.may_catch(raised)):
                raise CannotJoin(self._module, with_callers=True) from None
            failure = raised
        except CannotJoin as signal:
            signal.modules += [self._module] if signal.with_callers else []
            raise
        finally:
            b.is_tentative = was_tentative
            writes_outside = tracer.oldest_write < self._started_at
            tracer.oldest_write = min(tracer.oldest_write, oldest_write)
        return result, failure, writes_outside

    def _exit(self, result: Any) -> _Exit:
        b, tracer = self._b, self._tracer
        assigned = [self._snapshot.at(place) for place in self._places]
        containers: collections.Counter[int] = collections.Counter()

        def is_leaf(value: Any) -> bool:
            if self._snapshot.has(value):
                return True
            containers[id(value)] += isinstance(value, list | dict | collections.deque)
            return False

        leaves, structure = pytree.tree_flatten((result, assigned), is_leaf=is_leaf)
        if max(containers.values()) > 1:  # the joined result would have two in place of one
            raise CannotJoin(self._module)
        tensors = [tracer.traced(x).content for x in leaves if isinstance(x, torch.Tensor)]
        if any(content.faults for content in tensors):
            raise CannotJoin(self._module, with_callers=True)
        graph = Graph(list(b.main.parameters), list(b.main.ops), [content.ref.read() for content in tensors])
        numbers = [tracer.lowered(x) for x in leaves if type(x) in (int, Int)]
        return _Exit(
            structure, leaves, Guarded(graph, dict(b.sizes.dims), dict(b.progress.when), numbers=numbers)
        )

    def _are_alike(self, column: Sequence[Any]) -> bool:
        first = column[0]
        if all(x is first for x in column) or all(type(x) in (int, Int) for x in column):
            return True
        if all(isinstance(x, Traced) and x.content.created_at for x in column):  # the model's own have none
            if any(len(vars(x)) > 1 for x in column):  # the model has set an attribute on one
                return False
            return len({(x.content.step.dtype, len(x.content.step.shape), x.device) for x in column}) == 1
        return all(type(x) is type(first) and type(x) in _PLAIN and repr(x) == repr(first) for x in column)

    def _merged(self, columns: Sequence[Sequence[Any]], joined: Joined) -> list[Any]:
        tracer, leaves = self._tracer, []
        values, numbers = iter(joined.guarded.graph.results), iter(joined.guarded.numbers)
        roots = [x.content.ref.root for column in columns for x in column if isinstance(x, Traced)]
        for column in columns:
            leaf = column[0]
            if type(leaf) in (int, Int):
                leaf = tracer.number(next(numbers))
            elif isinstance(leaf, torch.Tensor):
                value = next(values)
                if any(x is not leaf for x in column):
                    contents: list[Content] = [x.content for x in column]
                    is_dense = all(content.step.is_dense for content in contents)
                    step = Step(value.dtype, value.shape, joined_by=None if is_dense else self._module)
                    leaf = tracer.wrap(Ref(value), step, leaf.device)
                    owners = ((content.ref.root, content.created_at) for content in contents)
                    shared = [
                        root for root, time in owners if time < self._started_at or roots.count(root) > 1
                    ]
                    if shared:
                        tracer.memory.maybe_shared.update(
                            dict.fromkeys([leaf.content.ref, *shared], self._module)
                        )
            leaves.append(leaf)
        return leaves
