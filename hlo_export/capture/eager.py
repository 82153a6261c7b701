"""Running the model itself, and leaving no mark of that."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from hlo_export.capture import backward, trees
from hlo_export.capture.internals import inner_tensors, set_version, version_of, without_torch_function
from hlo_export.capture.snapshot import Snapshot
from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.watcher import Watcher
from lowering.aten import schemas
from lowering.aten.internals import OpOverload, TorchDispatchMode, storage_id
from lowering.aten.refs import leaves_of

# A trace sets flags of the whole process, and it and an eager run both change the model for a while.
MODEL_LOCK = threading.RLock()


@functools.cache
def _may_write(op: OpOverload) -> bool:
    return bool(schemas.written_arguments(op)) or "norm" in op.name()


class _Undo(TorchDispatchMode):
    """Copies a tensor of the model just before it is first written, since copying all would double them."""

    supports_higher_order_operators = True

    def __init__(self, snapshot: Snapshot, run_op: Callable[..., Any]) -> None:
        super().__init__()
        self._run_op = run_op
        self._snapshot = snapshot
        self._count = 0  # of the snapshot's tensors, which grow as more of the model's code runs
        self._unwritten: dict[Any, list[torch.Tensor]] = {}
        self._memory: list[tuple[torch.Tensor, torch.Tensor, int]] = []  # each with its data and version
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._watch_new_tensors()

    def _watch_new_tensors(self) -> None:
        with without_torch_function():
            for x in list(self._snapshot.tensors.values())[self._count :]:
                if x.layout != torch.strided or x.is_nested or torch.nn.parameter.is_lazy(x):
                    continue
                data, gradient = x.data, x.grad if x.is_leaf else None
                self._memory.append((x, data, version_of(x)))
                for each in (data, gradient):
                    # An expanded tensor takes no write.
                    if each is not None and each.layout == torch.strided and 0 not in each.stride():
                        self._unwritten.setdefault(storage_id(each), []).append(each)
        self._count = len(self._snapshot.tensors)

    @unlogged
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self._snapshot.tensors) > self._count:
            self._watch_new_tensors()
        if isinstance(op, OpOverload) and _may_write(op):
            given = schemas.by_name(op, args, kwargs or {})
            names = [*schemas.written_arguments(op), "running_mean", "running_var"]  # norms declare neither
            for x in filter(torch.is_tensor, leaves_of([given.get(name) for name in names])):
                self.before_write(x)
        return self._run_op(op, *args, **(kwargs or {}))

    def before_write(self, x: torch.Tensor) -> None:
        if not x.is_nested:
            self._saved += [(each, each.clone()) for each in self._unwritten.pop(storage_id(x), ())]

    def undo(self) -> None:
        for data, values in self._saved:
            with torch.inference_mode(data.is_inference()):
                data.copy_(values)
        for x, data, version in self._memory:
            # A subclass that wraps other tensors, as torchao's weights do, has no memory of its own.
            if not x.is_meta and not inner_tensors(x) and not x.is_set_to(data):
                x.data = data
            set_version(x, version)


_open: list[_Undo] = []  # under MODEL_LOCK


def before_raw_write(x: torch.Tensor) -> None:
    """`x` may be written without an op, as through a NumPy array, and each open `undone` must know."""
    for undo in list(_open):
        undo.before_write(x)


@contextlib.contextmanager
def undone(snapshot: Snapshot, run_op: Callable[..., Any] = operator.call) -> Iterator[None]:
    """Run the model for inference, and then put back the snapshot and the values of its tensors."""
    with torch.no_grad():
        _open.append(undo := _Undo(snapshot, run_op))
        try:
            with undo:
                yield
        finally:
            _open.pop()
            snapshot.restore()
            undo.undo()


@contextlib.contextmanager
def scratch_state(model: Any, on_function: Callable[[FrameType], None] | None = None) -> Iterator[Snapshot]:
    """Run `model` for inference, and leave it and the random generators as they were."""

    def on_first_call(frame: FrameType) -> None:
        snapshot.add_globals(frame)
        if on_function is not None:
            on_function(frame)

    with (
        MODEL_LOCK,
        torch.compiler.set_stance("force_eager"),
        contextlib.closing(Snapshot(model, as_is=True)) as snapshot,
        undone(snapshot),
        Watcher(on_first_call, finds_functions=False).watching(),
    ):
        yield snapshot


class AsExported:
    """Calls a model with autograd on or off, as an export of it does. Its first call finds out which."""

    def __init__(self, example: Any) -> None:
        """The inputs that need a gradient in the `example`, which is `(args, kwargs)` or None, get one."""
        self._example = example
        self._use: backward.AutogradUse | None = None

    def call(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._use is None:
            self._use = backward.AutogradUse()
            self._use.choose(lambda: self._trial(model, (args, kwargs)))
        use = self._use

        def run_backward(request: backward.Pass) -> Any:
            if not use.is_used:  # on a path that the first call did not take
                use.is_used = use.is_on = True
            return request.run()

        return self._run(model, (args, kwargs), run_backward)

    def _run(self, model: Callable[..., Any], arguments: Any, run_backward: Any) -> Any:
        assert self._use is not None
        if self._use.is_used and self._example is not None:
            for x, like in zip(*map(trees.leaves, (arguments, self._example)), strict=False):
                if (
                    torch.is_tensor(like)
                    and like.requires_grad
                    and torch.is_tensor(x)
                    and x.is_floating_point()
                ):
                    x.requires_grad_()
        with torch.set_grad_enabled(self._use.is_on), backward.intercepted(run_backward):
            return model(*arguments[0], **arguments[1])

    def _trial(self, model: Callable[..., Any], arguments: Any) -> backward.Trial:
        functions: list[CodeType] = []
        passes: list[backward.Pass] = []

        def run_backward(request: backward.Pass) -> Any:
            passes.append(request)
            return request.run()

        with scratch_state(model, lambda frame: functions.append(frame.f_code)):
            try:
                self._run(model, trees.cloned(arguments), run_backward)
            except Exception:
                return backward.Trial(True, bool(passes), functions)
        return backward.Trial(False, bool(passes), functions)
