"""Converting StableHLO to TFLite, and running the result on LiteRT."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from hlo_export.artifacts.tflite.device import checked_accelerator
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.conversion import quantization
from hlo_export.conversion.late_shapes import LateShapeWarning
from hlo_export.conversion.options import BucketSizes, ConversionOptions, IntegerIO, Names, Samples
from hlo_export.conversion.pipeline import DEFAULT_SIGNATURE, convert
from hlo_export.conversion.targets import target_named
from hlo_export.errors import ExportError
from lowering.tflite import packages
from lowering.tflite.quant.weights import INT4_MODES

__all__ = ["LateShapeWarning", "TFLiteModel", "to_tflite"]

if TYPE_CHECKING:
    import jax

    from hlo_export.artifacts.program import Program

Convertible: TypeAlias = "Program | bytes | str | os.PathLike[str] | jax.export.Exported"


def to_tflite(
    source: Convertible | Mapping[str, Convertible],
    *,
    target: str = "cpu",
    buckets: BucketSizes = None,
    accelerator: str = "cpu",
    quantize: str | None = None,
    samples: Samples = None,
    keep_float: str | Collection[str] = (),
    integer_io: IntegerIO = None,
    input_names: Names = None,
    output_names: Names = None,
    channels_last: bool | Collection[str] = False,
    narrow_64bit: bool = False,
    keep_nan: bool = True,
    fixed_size: bool | None = None,
    winograd: bool | None = None,
    repack_cache: bool = True,
    state: str = "explicit",
    dynamic_shapes: Any = None,
    verify: bool = False,
) -> TFLiteModel:
    """Convert a program to one `.tflite` file, which serves all of its sizes. See docs/tflite.md.

    Args:
        source: a `Program`, or whatever `load` takes. Or a dict of those, for a file with a signature by each
            name. Programs of one model share their state.
        target: where the file will run. "cpu" suits most apps. "gpu" is LiteRT's GPU accelerator, and "web"
            is LiteRT.js: see docs/gpu.md. "integer" gives a file without floats, for an NPU. Those three
            imply `narrow_64bit`, `fixed_size` and no `keep_nan`. "mediapipe" is for a program that
            `export_for_task` made for MediaPipe Tasks.
        buckets: for "gpu", "web" and "integer", the sizes of each Dim at which to store a static signature,
            as in `{"tokens": [32, 128]}`. An input is padded to the smallest that fits.
        accelerator: "cpu" or "gpu": what the result runs on in this process, and so what `verify` checks.
        quantize: how to store the weights in fewer bits, such as "dynamic_int8". docs/quantization.md lists
            the modes.
        samples: a list of real inputs, each a tensor, a tuple of arguments or a dict of keyword arguments.
            "int8" and "int16" need them, and any mode measures its error on them. Pass them as the file takes
            them, so with the channels last after `channels_last`. For several signatures, pass a list by
            the name of each. int4 is much more accurate with them. For that, a model from
            `export_for_generation` writes its own, from any prompts or sources that you pass here.
        keep_float: the layers that `quantize` leaves alone, by their modules' names or patterns with `*`.
        integer_io: "uint8", "int8" or "int16", in place of the file's float inputs and outputs. Or a dict by
            their names, with one of those or `(dtype, scale, zero_point)` for each.
        input_names, output_names: a name for each tensor in order, or `{old: new}`. By default they are
            named after the parameters of `forward` and the keys of dicts.
        channels_last: the names of the inputs and outputs that become (N, ..., C), as a camera's frames are.
            True picks all that have four axes.
        narrow_64bit: take, compute and return int32 and float32 in place of int64 and float64. Integer
            arithmetic then wraps at 32 bits.
        keep_nan: False saves a few ops if no value is NaN, infinite or above 1e37. Those ops carry NaN
            through pools, maxima, `argmax`, `exp` and `log`, keep an infinity in its place in pools and
            convolutions, and correct roots, logarithms and exponentials of such large numbers.
        fixed_size: whether an output whose size depends on values, such as a list of detections, is padded
            to its bound and gets a count. By default it is, if it has a bound. False gives a file that is
            safe only on LiteRT's `Interpreter`.
        winograd: for the 3x3 convolutions of a float file for the CPU. True is faster than the default, but
            lets rounding errors and NaN spread to nearby outputs. False gives a slower, smaller file.
        repack_cache: False reads a language model's key-value cache in place for each new token. That is
            faster on some CPUs and slower on others, so time both. See docs/generation.md#speed.
        state: "explicit" makes the model's state extra inputs and outputs. With "variables", LiteRT keeps
            it from call to call. See docs/methods.md#in-an-app.
        dynamic_shapes: names and ranges for the dynamic axes of another producer's module, as for `load`.
        verify: compare the file with the model at sizes across the ranges, as `verify` does.

    Returns:
        A `TFLiteModel`, which you can call or save.

    Warns:
        SizeLimitWarning: the file serves fewer sizes than the program.
        LateShapeWarning: the file runs only on LiteRT's `Interpreter`.

    Raises:
        LoweringError: some ops cannot be expressed by LiteRT's builtin ops. It lists them all.
        VerificationError: `verify` found a mismatch.
    """
    from hlo_export.artifacts.loading import as_programs  # it imports JAX, which running a file does not need
    from hlo_export.linking import linked

    packages.schema()
    chosen = target_named(target)
    if buckets and "buckets" not in chosen.own_options:
        raise ExportError('buckets are for the targets "gpu", "web" and "integer"; this one needs none')
    if state not in ("explicit", "variables"):
        raise ExportError(f'state must be "explicit" or "variables", but is {state!r}')
    if state == "variables" and "state" not in chosen.own_options:
        raise ExportError(f'the target "{chosen.name}" has no variables; leave out state="variables"')
    mode = quantization.mode_of(quantize, chosen, has_samples=samples is not None)
    if samples is not None and not (mode or integer_io or chosen.float_reference):
        raise ExportError("samples= serves quantisation, but quantize= is not given")
    keep_float = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    if keep_float and not (mode and "keep_float" in chosen.own_options):
        raise ExportError('keep_float needs quantize=, and another target than "integer"')
    if isinstance(channels_last, str):
        channels_last = [channels_last]
    options = ConversionOptions(
        mode=mode,
        samples=samples,
        input_names=input_names,
        output_names=output_names,
        channels_last=channels_last or False,
        narrow=narrow_64bit,
        keep_nan=keep_nan,
        fixed_size=fixed_size,
        buckets=buckets,
        accelerator=checked_accelerator(accelerator, chosen.profile.name),
        keep_float=keep_float,
        integer_io=integer_io,
        winograd=winograd,
        repack_cache=repack_cache,
        state=state,
    )
    programs = linked(as_programs(source, DEFAULT_SIGNATURE, dynamic_shapes))
    model = convert(programs, _with_own_samples(options, programs), chosen)
    if verify:
        from hlo_export.verification import verify_conversion  # it imports torch

        verify_conversion(model)
    return model


def _with_own_samples(options: ConversionOptions, programs: Mapping[str, Program]) -> ConversionOptions:
    """For int4, a model that generates writes its own samples. Those of the user are then their starts."""
    changes_ports = options.input_names or options.output_names or options.integer_io
    if options.mode not in INT4_MODES or isinstance(options.samples, Mapping) or changes_ports:
        return options
    from hlo_export.generation import own_samples

    write = own_samples.writer({name: each.signature for name, each in programs.items()}, options.samples)
    return replace(options, samples=None, write_samples=write) if write else options
