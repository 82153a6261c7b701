"""Fourier transforms. StableHLO has them for fixed lengths only, so the others are built here."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowering.aten.promotion import float_type
from lowering.aten.registry import Rule, aten, rule
from lowering.aten.rules.common import absolute, along, conjugate, cos, imag, real, rsqrt, sin
from lowering.aten.rules.indexing.scattering import count_into
from lowering.aten.rules.pointwise.arithmetic import mul
from lowering.aten.rules.pointwise.complex_numbers import complex_, view_as_real
from lowering.aten.rules.shaping.joining import roll
from lowering.aten.rules.shaping.padding import pad, pad_or_crop
from lowering.ir import Builder, Tensor
from shape_inference import Size, le, lt, minimum, product

_UNSCALED, _BY_ROOT, _BY_LENGTH = range(3)  # the values of ATen's `normalization`
_LONGEST_PRODUCT = 1024  # longer signals with a known bound go through Bluestein's algorithm
_LONGEST_UNBOUNDED = 46340  # whose square still fits into int32


def _turns(b: Builder, steps: Tensor, period: Size, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The cosine and sine of -2 pi steps / period, with the angle reduced exactly."""
    angle = b.convert(b.elementwise("remainder", steps, period), dtype) / period * (-2 * math.pi)
    return cos(angle), sin(angle)


def _by_product(b: Builder, x: Tensor, count: Size) -> Tensor:
    length = x.shape[-1]
    b.require(le(length, _LONGEST_UNBOUNDED), "give the length of this Fourier transform an upper bound")
    waves = _turns(b, b.iota([length, count], 0) * b.iota([length, count], 1), length, x.dtype.to_real())

    def project(part: Tensor) -> list[Tensor]:
        return [b.dot_general(part, wave, ([x.rank - 1], [0])) for wave in waves]

    if not x.dtype.is_complex:
        return complex_(b, *project(x))
    (real_cos, real_sin), (imag_cos, imag_sin) = project(real(x)), project(imag(x))
    return complex_(b, real_cos - imag_sin, real_sin + imag_cos)


def _by_convolution(b: Builder, x: Tensor, count: Size, bound: int) -> Tensor:
    """Bluestein's algorithm: a transform of any length is a convolution with a chirp."""
    length, last, fixed = x.shape[-1], x.rank - 1, 1 << (2 * bound - 2).bit_length()
    places = b.iota([fixed], dtype=torch.int64)
    distance = b.minimum(places, fixed - places)
    chirp = complex_(b, *_turns(b, distance * distance, 2 * length, x.dtype.to_real()))
    signal = b.pad_axis(b.convert(x, chirp.dtype), last, 0, fixed - length) * chirp
    spectrum = b.fft(signal, "FFT", [fixed]) * b.fft(conjugate(chirp), "FFT", [fixed])
    return b.slice_axis(b.fft(spectrum, "IFFT", [fixed]) * chirp, last, 0, count)


def _forward(b: Builder, x: Tensor, onesided: bool = False) -> Tensor:
    """The unscaled transform of the last axis."""
    length = x.shape[-1]
    b.require(lt(0, length), "an empty axis has no Fourier transform")
    if isinstance(length, int):
        if onesided:
            return b.fft(x, "RFFT", [length])
        return b.fft(b.convert(x, x.dtype.to_complex()), "FFT", [length])
    count, bound = b.sizes.simplify(length // 2 + 1) if onesided else length, b.sizes.upper_bound(length)
    if bound is None or bound <= _LONGEST_PRODUCT:
        return _by_product(b, x, count)
    return _by_convolution(b, x, count, bound)


def _resized(b: Builder, x: Tensor, axis: int, size: Size) -> Tensor:
    high = [size - x.shape[axis] if other == axis else 0 for other in range(x.rank)]
    return pad_or_crop(b, x, [0] * x.rank, high, 0)


def _to_real(b: Builder, x: Tensor, length: Size) -> Tensor:
    """The unscaled inverse transform of the first half of a Hermitian spectrum."""
    last = x.rank - 1
    x = _resized(b, x, last, length // 2 + 1)
    if isinstance(length, int):
        return b.fft(x, "IRFFT", [length]) * length
    places = b.iota(x.shape[-1:])
    halves = b.select(b.eq(places, 0) | b.eq(places * 2, length), x, x * 2)  # the others stand for two
    return real(_forward(b, _resized(b, conjugate(halves), last, length)))


def _on_axis(b: Builder, x: Tensor, dim: int, transform: Any, *args: Any) -> Tensor:
    axis, last = dim % x.rank, x.rank - 1
    return b.move_axis(transform(b, b.move_axis(x, axis, last), *args), last, axis)


def _normalised(b: Builder, x: Tensor, normalization: int, lengths: Sequence[Size]) -> Tensor:
    if normalization == _UNSCALED:
        return x
    count = b.tensor(product(lengths), x.dtype.to_real())
    factor = rsqrt(count) if normalization == _BY_ROOT else 1 / count
    return complex_(b, real(x) * factor, imag(x) * factor) if x.dtype.is_complex else x * factor


@rule(aten._fft_c2c)
def complex_to_complex(
    b: Builder, x: Tensor, dims: Sequence[int], normalization: int, forward: bool
) -> Tensor:
    x = x if forward else conjugate(x)
    for dim in dims:
        x = _on_axis(b, x, dim, _forward)
    return _normalised(b, x if forward else conjugate(x), normalization, [x.shape[dim] for dim in dims])


@rule(aten._fft_r2c)
def real_to_complex(b: Builder, x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    result = complex_to_complex(b, _on_axis(b, x, dims[-1], _forward, onesided), dims[:-1], _UNSCALED, True)
    return _normalised(b, result, normalization, [x.shape[dim] for dim in dims])


@rule(aten._fft_c2r)
def complex_to_real(b: Builder, x: Tensor, dims: Sequence[int], normalization: int, length: Size) -> Tensor:
    result = _on_axis(b, complex_to_complex(b, x, dims[:-1], _UNSCALED, False), dims[-1], _to_real, length)
    return _normalised(b, result, normalization, [result.shape[dim] for dim in dims])


def _public(name: str) -> Rule:
    """`torch.fft.<name>` and its 2-D and N-D forms."""
    forward = not name.startswith("i")

    def lower(b: Builder, x: Tensor, sizes: Any, dims: Any, norm: str | None) -> Tensor:
        if isinstance(dims, int):
            sizes, dims = [sizes], [dims]
        dims = range(x.rank - len(sizes or x.shape), x.rank) if dims is None else dims
        sizes = [None if size == -1 else size for size in sizes or [None] * len(dims)]
        to_real = name in ("irfft", "hfft")
        x = b.convert(x, float_type(x.dtype))
        for dim, size in list(zip(dims, sizes, strict=True))[: len(dims) - to_real]:
            x = x if size is None else _resized(b, x, dim % x.rank, size)
        scaled_here = (norm == "forward") == forward
        normalization = _BY_ROOT if norm == "ortho" else _BY_LENGTH if scaled_here else _UNSCALED
        if name in ("rfft", "ihfft"):
            result = real_to_complex(b, x, dims, normalization, True)
            return result if forward else conjugate(result)
        if not to_real:
            return b.convert(complex_to_complex(b, x, dims, normalization, forward), x.dtype.to_complex())
        length = 2 * (x.shape[dims[-1]] - 1) if sizes[-1] is None else sizes[-1]
        x = b.convert(x, x.dtype.to_complex())
        return complex_to_real(b, conjugate(x) if forward else x, dims, normalization, length)

    return lower


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    rule(*(getattr(aten, f"fft_{_name}{suffix}") for suffix in ("", "2", "n")))(_public(_name))


def _shift(sign: int) -> Rule:
    def lower(b: Builder, x: Tensor, dims: Sequence[int] | None) -> Tensor:
        dims = range(x.rank) if dims is None else dims
        return roll(b, x, [sign * (x.shape[dim] // 2) for dim in dims], dims) if dims else x

    return lower


rule(aten.fft_fftshift)(_shift(1))
rule(aten.fft_ifftshift)(_shift(-1))


def _centred_window(
    b: Builder, window: Tensor | None, width: Size | None, n_fft: Size, dtype: torch.dtype
) -> Tensor:
    window = b.full([n_fft if width is None else width], 1, dtype) if window is None else window
    margin = n_fft - window.shape[0]
    return b.pad_axis(window, 0, margin // 2, margin - margin // 2)


def _frame_places(b: Builder, frames: Size, n_fft: Size, hop: Size) -> Tensor:
    return b.iota([frames, n_fft], 0) * hop + b.iota([frames, n_fft], 1)


@rule(aten.stft.default)
def stft(
    b: Builder,
    x: Tensor,
    n_fft: Size,
    hop: Size | None,
    width: Size | None,
    window: Tensor | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Tensor:
    hop, last, span = hop or n_fft // 4, x.rank - 1, n_fft
    if align_to_window:
        span = width or n_fft
        x = b.pad_axis(x, last, (n_fft - span) // 2, n_fft - span - (n_fft - span) // 2)
    b.require(le(n_fft, x.shape[last]), "the signal must be at least n_fft long")
    frames = b.take(x, _frame_places(b, (x.shape[last] - n_fft) // hop + 1, n_fft, hop), last)
    frames = mul(b, frames, _centred_window(b, window, width, n_fft, x.dtype))
    onesided = not frames.dtype.is_complex if onesided is None else onesided
    result = _normalised(b, _forward(b, frames, onesided), _BY_ROOT if normalized else _UNSCALED, [n_fft])
    result = b.move_axis(result, last + 1, last)
    as_complex = frames.dtype.is_complex if return_complex is None else return_complex
    return result if as_complex else view_as_real(b, result)


@rule(aten.stft.center)
def centred_stft(
    b: Builder, x: Tensor, n_fft: Size, hop: Any, width: Any, window: Any, center: bool, mode: str, *rest: Any
) -> Tensor:
    x = pad(b, x, [n_fft // 2] * 2, mode, None) if center else x
    return stft(b, x, n_fft, hop, width, window, *rest)


@rule(aten.istft)
def istft(
    b: Builder,
    x: Tensor,
    n_fft: Size,
    hop: Size | None,
    width: Size | None,
    window: Tensor | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Size | None,
    return_complex: bool,
) -> Tensor:
    hop, count, normalization = hop or n_fft // 4, x.shape[-1], _BY_ROOT if normalized else _BY_LENGTH
    x = b.transpose(x, [x.rank - 1, x.rank - 2, *range(x.rank - 2)])
    if return_complex:
        frames = complex_to_complex(b, x, [1], normalization, False)
    else:
        frames = complex_to_real(b, x, [1], normalization, n_fft)
    window = b.convert(_centred_window(b, window, width, n_fft, frames.dtype), frames.dtype)
    full, start = n_fft + hop * (count - 1), n_fft // 2 if center else 0
    length = full - 2 * start if length is None else length

    def overlapped(frames: Tensor) -> Tensor:
        samples = b.reshape(frames, [count * n_fft, *frames.shape[2:]])
        signal = count_into(b, full, _frame_places(b, count, n_fft, hop), samples)
        return b.slice_axis(signal, 0, start, minimum(start + length, full))

    envelope = overlapped(b.broadcast(window * window, [count, n_fft]))
    b.check(absolute(envelope) >= 1e-11, "the windows must overlap so that they cover every sample")
    signal = b.move_axis(overlapped(frames * along(b, window, frames, 1)), 0, x.rank - 2) / envelope
    return _resized(b, signal, signal.rank - 1, length)
