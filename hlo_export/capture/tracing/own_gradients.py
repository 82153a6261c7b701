"""Functions that autograd cannot follow at dynamic sizes, since it reads those as plain numbers.

Each becomes one node of its graph, whose backward pass runs the function's own lowering backwards.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from hlo_export.capture.internals import below_autograd
from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.signals import NewState, Refusal
from hlo_export.errors import LoweringError, Unsupported
from lowering.aten.internals import SYMBOLIC_NUMBERS, outside_modes, pytree
from lowering.aten.refs import Ref
from lowering.aten.rules.gradients.reverse_mode import Tape, or_zeros
from lowering.ir import obstacle_from

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

# None of these returns a view, and tests compare the gradient of each with PyTorch's.
_ALWAYS = frozenset(
    """
    lstm gru rnn_tanh rnn_relu _pack_padded_sequence _pad_packed_sequence
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    masked_select sgn stft take_along_dim tensordot
    """.split()
)
_IF_GIVEN_SIZES = frozenset(
    "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d max_pool1d max_pool2d max_pool3d".split()
)
_IF_THEY_READ_SIZES = frozenset(
    """
    interpolate _upsample_bilinear2d_aa group_norm cross_entropy linear_cross_entropy nll_loss
    block_diag combinations corrcoef cov gradient kron linalg_multi_dot
    """.split()
)
# Their gradients use singular vectors or eigenvectors, in a way that does not depend on their signs.
_SPECTRAL = frozenset(
    "linalg_svdvals linalg_eigvalsh linalg_cond linalg_matrix_norm linalg_norm norm".split()
)


def differentiable(
    tracer: Tracer, name: str, run: Callable[..., Any], leaves: Sequence[Any]
) -> Callable[..., Any]:
    """Return what to call in place of `run`, a call of the function `name` that autograd must record."""
    use = tracer.session.autograd
    has_sizes = any(isinstance(x, SYMBOLIC_NUMBERS) for x in leaves)
    is_listed = name in _ALWAYS or name in use.read_sizes or (name in _IF_GIVEN_SIZES and has_sizes)
    operands = [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad] if is_listed else []
    if operands and not (use.differentiates_twice or operands[0].is_complex()):
        return lambda *args: _as_one_node(tracer, name, functools.partial(run, *args), operands)
    if name in _IF_THEY_READ_SIZES and not is_listed:
        return functools.partial(_unless_it_reads_sizes, tracer, name, run)
    if name in _SPECTRAL:
        return functools.partial(_with_any_signs, tracer, run)
    return run


def _unless_it_reads_sizes(tracer: Tracer, name: str, run: Callable[..., Any], *args: Any) -> Any:
    """Whether PyTorch's C++ wants a dynamic shape as plain numbers depends on the arguments."""

    def trace_again() -> None:
        tracer.session.autograd.read_sizes.add(name)
        raise NewState

    tracer.b.on_reading_shape = trace_again
    try:
        return run(*args)
    finally:
        tracer.b.on_reading_shape = None


def _with_any_signs(tracer: Tracer, run: Callable[..., Any], *args: Any) -> Any:
    tracer.b.signs_matter = False
    try:
        return run(*args)
    finally:
        tracer.b.signs_matter = True


def _as_one_node(tracer: Tracer, name: str, run: Callable[[], Any], operands: Sequence[torch.Tensor]) -> Any:
    b, location = tracer.b, users_line(name)
    by_memory = {tracer.traced(x).content.ref: x for x in operands}
    structures = []

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: torch.Tensor) -> Any:
            values = list(map(tracer.read, tensors))
            inputs = list(map(b.boundary, values))
            start = len(b.graph.ops)
            try:
                for ref, x in zip(by_memory, inputs, strict=True):
                    ref.stand_in(x)
                with below_autograd(True):
                    results, structure = pytree.tree_flatten(run())
            finally:
                for ref, x in zip(by_memory, values, strict=True):
                    ref.stand_in(x)
            structures.append(structure)
            ctx.tape = Tape(inputs, b.graph.ops[start:], list(map(tracer.read, results)))
            ctx.set_materialize_grads(False)
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *slopes: torch.Tensor | None) -> Any:
            if torch.is_grad_enabled():  # only PyTorch's own formulas have gradients in turn
                tracer.session.autograd.differentiates_twice = True
                raise NewState
            b.location = location
            try:
                with outside_modes():
                    grads = ctx.tape.gradients(b, [None if x is None else tracer.read(x) for x in slopes])
            except Unsupported as error:
                raise Refusal(LoweringError([obstacle_from(error, location)])) from None
            pairs = zip(or_zeros(b, grads, ctx.tape.inputs), by_memory.values(), strict=True)
            return tuple(tracer.wrap(Ref(grad), device=x.device) for grad, x in pairs)

    results = Node.apply(*by_memory.values())
    return pytree.tree_unflatten(results, structures[0])


def max_pool1d(tracer: Tracer, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch takes this form too for a tensor that needs a gradient, but only after it has read its size."""
    if not (torch.is_grad_enabled() and input.requires_grad):
        return NotImplemented
    return F.max_pool1d_with_indices(input, *args, **kwargs)[0]
