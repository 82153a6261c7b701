"""PyTorch's own word on an op at fixed sizes: whether its arguments are valid, and its results' types."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from hlo_export.capture.internals import FAKE_TENSOR_LOG, NO_FAKE_RESULT, FakeTensorMode
from lowering.aten import schemas
from lowering.aten.internals import OpOverload, outside_modes
from lowering.aten.refs import leaves_of, map_leaves
from lowering.ir import RuntimeScalar, Tensor
from shape_inference import evaluate

_UNROLLED = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})  # over the example's length, which is slow


def concrete(value: Any, point: Mapping[str, int]) -> Any:
    if isinstance(value, RuntimeScalar):
        return value.kind(1)
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return evaluate(value, point) if isinstance(value, sympy.Expr) else value


class Fakes:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._results: dict[Hashable, Any] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        was_disabled, FAKE_TENSOR_LOG.disabled = FAKE_TENSOR_LOG.disabled, True
        try:
            with outside_modes(), self._mode:
                yield
        finally:
            FAKE_TENSOR_LOG.disabled = was_disabled

    def empty(
        self, dtype: torch.dtype, shape: Sequence[int], order: Sequence[int] | None = None
    ) -> torch.Tensor:
        with self.active():
            return torch.empty_permuted(shape, list(order or range(len(shape))), dtype=dtype, device="cpu")

    def run(self, op: OpOverload, arguments: Mapping[str, Any]) -> Any:
        with self.active():
            return schemas.call(op, arguments)

    def attempt(self, op: OpOverload, arguments: Mapping[str, Any]) -> Any:
        try:
            return self.run(op, arguments)
        except Exception:
            return None

    def results(self, op: OpOverload, arguments: Mapping[str, Any], point: Mapping[str, int]) -> Any:
        """For the graph's values at these sizes, or None if PyTorch cannot tell. Raises what eager would."""

        def described(x: Any) -> Any:
            if isinstance(x, Tensor):
                return _Type((x.dtype, *(evaluate(size, point) for size in x.shape)))
            return concrete(x, point)

        if op.overloadpacket.__name__ in _UNROLLED:
            return None
        given = map_leaves(described, dict(arguments))
        if (key := (op, repr(given))) not in self._results:
            try:
                with self.active():
                    fakes = map_leaves(lambda x: x.empty() if isinstance(x, _Type) else x, given)
                    self._results[key] = schemas.call(op, fakes)
            except (*NO_FAKE_RESULT, NotImplementedError):
                self._results[key] = None
            except RuntimeError as error:
                if "fake impl" not in str(error) and op.namespace == "aten":
                    raise
                self._results[key] = None
        return self._results[key]


class _Type:
    def __init__(self, parts: tuple[Any, ...]) -> None:
        self.dtype, *self.shape = parts

    def __repr__(self) -> str:
        return f"{self.dtype}{self.shape}"

    def empty(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu")


def disagreement(op: OpOverload, results: Any, expected: Any, point: Mapping[str, int]) -> str:
    """How a rule's results differ from PyTorch's, if they do."""
    ours, theirs = leaves_of(results), leaves_of(expected)
    if all(each is None for each in theirs):
        return ""
    if len(ours) != len(theirs):
        return f"its rule gives {len(ours)} results, but PyTorch gives {len(theirs)}"
    # PyTorch's kernels disagree about the extra results that they save for the backward pass.
    for result, wanted in zip(ours[:1] if op.namespace == "aten" else ours, theirs, strict=False):
        if not isinstance(wanted, torch.Tensor):
            continue
        if schemas.has_out(op) and not wanted.numel():  # some fake kernels do not resize `out`
            continue
        if isinstance(result, Tensor) and (result.dtype, result.rank) == (wanted.dtype, wanted.ndim):
            with contextlib.suppress(KeyError):  # a size that depends on values
                if [evaluate(size, point) for size in result.shape] != list(wanted.shape):
                    return f"its rule gives {result}, but PyTorch gives {wanted.dtype} {list(wanted.shape)}"
            continue
        return f"its rule gives {result}, but PyTorch gives {wanted.dtype} {list(wanted.shape)}"
    return ""
