"""Eager runs of the model at sizes of our choice, against which a capture is checked."""

import contextlib
import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hlo_export.capture import backward, trees
from hlo_export.capture.declarations import Declaration
from hlo_export.capture.dry_run import DryRun, NeedsValues
from hlo_export.capture.eager import before_raw_write, undone
from hlo_export.capture.leaves import Leaf
from hlo_export.capture.places import Route
from hlo_export.capture.roots import Root
from hlo_export.capture.samples import resized
from hlo_export.capture.session import Session
from hlo_export.capture.tracing import randomness
from hlo_export.capture.tracing.call_log import Call, Point, Recorder, unlogged
from hlo_export.capture.tracing.guards import Exploration, Guard
from hlo_export.capture.tracing.unknown import NotKnown
from hlo_export.capture.tracing.watcher import paused
from shape_inference import Condition, SizeEnv, evaluate
from shape_inference.conditions import holds
from shape_inference.regions import Region

_ONLY_ASK = frozenset("__get__ dim size numel __len__".split())
_HAND_OUT_MEMORY = frozenset("apply_ map_ map2_ numpy __array__ __dlpack__".split())
_MOST_CALLS = 100_000
_CALLS_PER_ROUND = 20
MOST_ELEMENTS = 1 << 24  # in the inputs of a run, unless the example has more


@dataclasses.dataclass
class Run:
    """One call, from the state that the model had at export."""

    calls: list[Call]
    error: Exception | None
    changes: Mapping[Route, Any]
    is_flawless: bool = False  # no call of PyTorch's has failed in it, not even one that the model caught
    recorder: Recorder = dataclasses.field(default_factory=lambda: Recorder(()))
    differentiates: bool = False

    def has_left(self, x: torch.Tensor) -> bool:
        """Whether `x` holds values from this run's inputs."""
        return self.recorder.is_from_inputs(x, self.calls)

    @property
    def model_fails(self) -> bool:
        return self.error is not None and not isinstance(self.error, NotKnown)


class _Endless(BaseException):
    """A loop on values may never end on inputs that were made up."""


class _Logging(torch.overrides.TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.calls: list[Call] = []
        self.has_failed = False
        self.differentiates = False
        self._steps = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ONLY_ASK or any(func is each for each in backward.STARTS):
            return func(*args, **(kwargs or {}))
        self._step()
        if name == "while_loop":  # whose rounds call nothing here
            args = (functools.partial(self._round, args[0]), *args[1:])
        with paused():
            if name in _HAND_OUT_MEMORY:
                before_raw_write(args[0])
            arguments = self._recorder.all_described((args, kwargs or {}))
            try:
                result = func(*args, **(kwargs or {}))
            except Exception:
                self.has_failed = True
                raise
            self.note(name, arguments, result)
        return result

    @unlogged
    def run_backward(self, request: backward.Pass) -> Any:
        self.differentiates = True
        return request.run()

    def _step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > _MOST_CALLS:
            raise _Endless

    def _round(self, test: Callable[..., Any], *carried: Any) -> Any:
        self._step(_CALLS_PER_ROUND)
        return test(*carried)

    def note(self, name: str, arguments: Sequence[Any], result: Any) -> None:
        if (call := self._recorder.call(name, arguments, result)) is not None:
            self.calls.append(call)


def call_forward(model: Root, args: Any, kwargs: Any) -> Any:
    """Call the model. The frames below this one are the model's; see `frames.ENTRY`."""
    return model(*args, **kwargs)


class Runs:
    def __init__(self, model: Root, declared: Declaration, session: Session) -> None:
        self.model = model
        self.declared = declared
        self._session = session
        self.snapshot = session.snapshot
        self._runs: dict[tuple[int, ...], Run] = {}
        self._has_chosen_autograd = False
        self.example = {name: dim.example or 0 for name, dim in declared.dims.items()}

    def inputs(self, point: Point, seed: int = 0) -> list[Any]:
        """Return a leaf for each of the example's. With the seed 0, at its sizes, they have its values."""
        generator = torch.Generator().manual_seed(seed)
        is_used = self._session.autograd.is_used
        leaves: list[Any] = []
        for leaf, shape in zip(self.declared.leaves, self.declared.shapes, strict=True):
            sizes = [evaluate(size, point) for size in shape or ()]
            if not isinstance(leaf, torch.Tensor):
                leaves.append(sizes[0] if sizes else leaf)
            elif not seed and sizes == list(leaf.shape):
                leaves.append(leaf.clone())
            else:
                leaves.append(resized(leaf, sizes, generator).to(leaf.device))
            if isinstance(leaf, torch.Tensor):
                leaves[-1] = leaves[-1].detach().requires_grad_(leaf.requires_grad and is_used)
        return leaves

    def call(self, leaves: Sequence[Any], log: _Logging | None = None) -> Any:
        """Call the model as it is now. The caller undoes what that changes."""
        log = log or _Logging(Recorder(()))
        with (
            warnings.catch_warnings(action="ignore"),
            torch.set_grad_enabled(self._session.autograd.is_on),
            backward.intercepted(log.run_backward),
            log,
        ):
            try:
                return call_forward(self.model, *self.declared.call(leaves))
            except _Endless:
                raise NotKnown(f"the run makes over {_MOST_CALLS} calls") from None

    def at(self, point: Point, in_full: bool = False) -> Run:
        """Return the run at `point`. Unless it must be `in_full`, an earlier one or a dry one will do."""
        if not self._has_chosen_autograd:
            self._has_chosen_autograd = True
            self._session.autograd.choose(self._trial)
        key = self._key(point)
        if not in_full and key not in self._runs:
            with contextlib.suppress(NeedsValues):
                if (run := self._run(point, DryRun())).error is None:
                    self._runs[key] = run
        if in_full or key not in self._runs:
            self._runs[key] = self._run(point, operator.call)
        return self._runs[key]

    def _key(self, point: Point) -> tuple[int, ...]:
        use = self._session.autograd
        return use.is_used, use.is_on, *(point[name] for name in self.example)

    def _trial(self) -> backward.Trial:
        run = self.at(self.example)
        functions = {id(code): code for call in run.calls for code in call.stack}
        return backward.Trial(run.error is not None, run.differentiates, functions.values())

    def again(self, point: Point) -> Run:
        """Return a new run of the same sort as the first at `point`."""
        del self._runs[self._key(point)]
        return self.at(point)

    def succeeds_at(self, point: Point) -> bool:
        return self.is_affordable(point) and self.at(point, in_full=True).error is None

    def _run(self, point: Point, run_op: Callable[..., Any]) -> Run:
        snapshot = self.snapshot
        given = [x for x in self.declared.leaves if isinstance(x, torch.Tensor)]
        if any(x.is_meta or torch.nn.parameter.is_lazy(x) for x in (*snapshot.tensors.values(), *given)):
            return Run([], NotKnown("a tensor has no values"), {})
        leaves = self.inputs(point)
        recorder = Recorder(snapshot.tensors.values())
        log = _Logging(recorder)
        log.note("input", [], leaves)
        with undone(snapshot, run_op):
            for generator in snapshot.generators * 2:  # so that a draw which the trace froze differs
                randomness.advance(generator)
            try:
                with self._session.watcher.watching():
                    result = self.call(leaves, log)
            except Exception as error:
                return Run(log.calls, error, {}, differentiates=log.differentiates)
            log.note("return", recorder.all_described(trees.leaves(result)), ())
            return Run(log.calls, None, snapshot.changes(), not log.has_failed, recorder, log.differentiates)

    def is_affordable(self, point: Point) -> bool:
        shapes = [shape for shape in self.declared.shapes if shape]
        count, usual = (
            sum(math.prod(evaluate(n, at) for n in shape) for shape in shapes) for at in (point, self.example)
        )
        return count <= max(MOST_ELEMENTS, usual)

    def points_on(self, exploration: Exploration, leaves: Sequence[Leaf]) -> list[Point]:
        """Return the example's sizes, and enough small ones that each path has one."""
        served = [
            [*conditions_on_dims(leaf.guards), *(each.condition for each in leaf.constraints)]
            for leaf in leaves
            if leaf.outcome
        ]
        sizes = SizeEnv(self.declared.dims.values())
        small: list[Point] = []
        for conditions in dict.fromkeys(map(conditions_on_dims, exploration.paths.values())):
            if any(all(holds(each, point) for each in conditions) for point in small):
                continue
            found = (Region(sizes, each).smallest_point(*conditions) for each in served)
            point = next((each for each in found if each is not None), None)
            if point is not None and self.is_affordable(point):
                small.append(point)
        return [self.example, *(point for point in small if point != self.example)]


def conditions_on_dims(guards: Sequence[Guard]) -> tuple[Condition, ...]:
    return tuple(guard.outcome for guard in guards if not guard.is_on_values)
