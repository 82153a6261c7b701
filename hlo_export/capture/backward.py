"""Noticing that a model runs autograd, which is off in every other export."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch

from hlo_export.capture.internals import FUNCTORCH_FOLDER, RUN_BACKWARD, without_torch_function
from hlo_export.capture.tracing.frames import is_model_file, model_stack

STARTS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One eager call of a model."""

    fails: bool
    differentiates: bool
    functions: Iterable[CodeType]  # that it has run

    @property
    def may_differentiate(self) -> bool:
        """Whether it has, or its code could where autograd is on, as after `if loss.requires_grad:`."""
        names = {name for code in self.functions if is_model_file(code.co_filename) for name in code.co_names}
        return self.differentiates or "backward" in names or {"autograd", "grad"} <= names


@dataclasses.dataclass
class AutogradUse:
    """What the runs and traces of a model have shown so far."""

    is_used: bool = False  # so that the weights, and the inputs that ask for it, have gradients
    is_on: bool = False  # when the model is called. Otherwise it turns autograd on where it needs it
    writes_views: bool = False  # see `tracing/recording.py`
    differentiates_twice: bool = False  # see `tracing/own_gradients.py` for both
    read_sizes: set[str] = dataclasses.field(default_factory=set)

    def choose(self, call: Callable[[], Trial]) -> None:
        """A model that runs autograd is called with it on, as by default, unless only that makes it fail."""
        if self.is_used or not (plain := call()).may_differentiate:
            return
        self.is_used = self.is_on = True
        trial = call()
        if not plain.fails and (trial.fails or not trial.differentiates):
            self.is_used, self.is_on = plain.differentiates, False


@dataclasses.dataclass(frozen=True)
class Pass:
    """One backward pass that the model asks for."""

    run: Callable[[], Any]
    outputs: Sequence[Any]
    accumulates: bool  # into `.grad`

    def leaves(self) -> list[torch.Tensor]:
        """Return the tensors whose `.grad` it may change."""
        if not self.accumulates:
            return []
        with without_torch_function():
            tensors = [x for x in self.outputs if isinstance(x, torch.Tensor)]
            found = [x for x in tensors if x.is_leaf]
            pending: list[Any] = [x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in self.outputs]
        seen = set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
                if type(node).__name__ == "AccumulateGrad":
                    found.append(node.variable)
        return found


@contextlib.contextmanager
def intercepted(handler: Callable[[Pass], Any]) -> Iterator[None]:
    """Hand each backward pass of this thread to `handler`. Those of `torch.func` need no help."""
    engine, thread = getattr(torch.autograd, RUN_BACKWARD), threading.current_thread()

    def run_backward(outputs: Any, *args: Any, **options: Any) -> Any:
        def run() -> Any:
            with torch.autograd.set_multithreading_enabled(False):  # or a GPU's part has its own thread
                return engine(outputs, *args, **options)

        if threading.current_thread() is not thread or _is_in_torch_func():
            return engine(outputs, *args, **options)
        return handler(Pass(run, outputs, options["accumulate_grad"]))

    setattr(torch.autograd, RUN_BACKWARD, run_backward)
    try:
        yield
    finally:
        setattr(torch.autograd, RUN_BACKWARD, engine)


def _is_in_torch_func() -> bool:
    return any(FUNCTORCH_FOLDER in frame.f_code.co_filename for frame in model_stack())
