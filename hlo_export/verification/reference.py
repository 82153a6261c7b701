"""What an artifact is compared with: the model, or else the program that it was converted from."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from hlo_export.artifacts.program import Program
from hlo_export.capture.eager import scratch_state


@dataclass(frozen=True)
class Session:
    """A run of calls, from the initial state."""

    call: Callable[..., Any]
    state: Callable[[str], Any]  # the present value, by the artifact's name for it


def as_module(model: Any) -> Any:
    """An ExportedProgram's own guards refuse valid sizes over memory layout."""
    if not isinstance(model, ExportedProgram):
        return model
    try:
        return model.module(check_guards=False)
    except TypeError:
        return model.module()


@contextlib.contextmanager
def session(
    model: torch.nn.Module | None, program: Program | None, initial: Mapping[str, torch.Tensor]
) -> Iterator[Session]:
    """The model may have been called since the export, so it starts from the artifact's `initial` state."""
    if model is None:
        assert program is not None
        fresh = program.fresh()
        yield Session(fresh, lambda name: fresh.state.get(name))
        return
    with scratch_state(model) as snapshot, warnings.catch_warnings():
        warnings.simplefilter("ignore")

        def state(name: str) -> Any:
            own = name if name in snapshot.tensors else re.sub(r"_\d+$", "", name)  # an input had its name
            return snapshot.current(own) if own in snapshot.tensors else None

        for name, value in initial.items():
            held = state(name)
            if held is not None and held.shape == value.shape and not torch.equal(held.cpu(), value):
                with torch.inference_mode(held.is_inference()):
                    held.copy_(value)
        yield Session(model, state)
