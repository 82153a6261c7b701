"""What an artifact is compared with: the model, or else the program that it was converted from."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from hlo_export.artifacts.program import Program
from hlo_export.capture.eager import scratch_state
from hlo_export.capture.roots import together


@dataclass(frozen=True, eq=False)
class Reference:
    model: Callable[..., Any] | None
    program: Program | None
    owner: Any = None  # of the model, if that is a method

    @property
    def record(self) -> Any:
        """The model as it was at export, if it is the one that was exported in this process."""
        program = self.program
        if program is None or program.recipe is None or program.origin is None:
            return None
        return program.recipe.record if program.origin.model == self.model else None


@dataclass(frozen=True)
class Session:
    """A run of calls, from the initial state."""

    callables: Mapping[Reference, Callable[..., Any]]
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
def session(references: Sequence[Reference], initial: Mapping[str, torch.Tensor]) -> Iterator[Session]:
    """The model may have been called since the export, so it starts from the artifact's `initial` state."""
    first = references[0]
    if first.model is None:
        assert first.program is not None
        fresh = first.program.fresh()
        programs = {each: each.program.with_state(fresh.shared_state) for each in references if each.program}
        yield Session(programs, lambda name: fresh.state.get(name))
        return
    models = {each: each.model for each in references if each.model is not None}
    record = first.record
    named_from = record.root if record else first.model if first.owner is None else first.owner
    with (
        record.rewound(only_state=True) if record else contextlib.nullcontext(),
        scratch_state(together([named_from, *models.values()])) as snapshot,
        warnings.catch_warnings(action="ignore"),
    ):

        def state(name: str) -> Any:
            own = name if name in snapshot.tensors else re.sub(r"_\d+$", "", name)  # an input had its name
            return snapshot.current(own) if own in snapshot.tensors else None

        for name, value in initial.items() if not record else ():
            held = state(name)
            if held is not None and held.shape == value.shape and not torch.equal(held.cpu(), value):
                with torch.inference_mode(held.is_inference()):
                    held.copy_(value)
        yield Session(models, state)
