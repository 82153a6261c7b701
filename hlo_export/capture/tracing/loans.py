"""Constants that share their memory with a NumPy array, by `numpy()` or `from_numpy`.

A write through the array calls no op, so the memory is compared each time that the tensor is used.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import torch

from lowering.aten.internals import outside_modes
from lowering.aten.refs import Ref
from lowering.ir import dtypes

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


@dataclasses.dataclass(frozen=True)
class Loan:
    ref: Ref
    memory: torch.Tensor  # which the array shares
    seen: bytes  # what it held when the graph last agreed with it


def _bytes_of(memory: torch.Tensor) -> bytes:
    with outside_modes():
        return dtypes.to_numpy(memory).tobytes()


def lend(tracer: Tracer, ref: Ref, memory: torch.Tensor) -> None:
    tracer.memory.loans[ref] = Loan(ref, memory, _bytes_of(memory))


def take_writes(tracer: Tracer, ref: Ref | None = None) -> None:
    """Bring into the graph what was written through an array: to the memory of `ref`, or to any."""
    for loan in list(tracer.memory.loans.values()):
        if (ref is None or loan.ref.root is ref.root) and _bytes_of(loan.memory) != loan.seen:
            with outside_modes():
                values = loan.memory.clone(memory_format=torch.contiguous_format)
                loan.ref.write(constant := tracer.b.constant(dtypes.to_numpy(values)))
            tracer.history.know(constant, values)
            lend(tracer, loan.ref, loan.memory)


def pass_on_write(tracer: Tracer, ref: Ref) -> None:
    """An op has written to `ref`, which its arrays must show as long as it is a constant."""
    for loan in list(tracer.memory.loans.values()):
        if loan.ref.root is ref.root:
            del tracer.memory.loans[loan.ref]
            values = tracer.history.value_of(loan.ref.read())
            if values is not None and values.shape == loan.memory.shape:
                loan.memory.copy_(values)
                lend(tracer, loan.ref, loan.memory)
            elif tracer.session.snapshot.array_under(loan.memory) is not None:
                reason = "the model writes its inputs' values to a NumPy array that it keeps"
                raise tracer.b.refusal(reason, "keep them in a tensor")
