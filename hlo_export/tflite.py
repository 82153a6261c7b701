"""Converting StableHLO to TFLite, and running the result on LiteRT."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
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
    state: str = "explicit",
    dynamic_shapes: Any = None,
    verify: bool = False,
) -> TFLiteModel:
    """Convert a `Program`, or whatever `load` takes; or several of these, by signature name.

    Programs of one model share their state, whether or not `export_methods` exported them together.

    Args:
        target: "cpu"; or "gpu" or "web", for a file that LiteRT's GPU accelerator or LiteRT.js takes whole.
            Or "integer", for one without floats. These imply `narrow_64bit`, `fixed_size` and no `keep_nan`.
            Or "mediapipe", for a program that `export_for_task` made for MediaPipe Tasks.
        buckets: for "gpu" and "web", the values of each Dim at which to store a static signature.
        accelerator: "cpu" or "gpu": what the result runs on here, and so what `verify` checks.
        quantize: "dynamic_int8", "dynamic_int4", "weight_only_int8", "weight_only_int4", "int8", "int16"
            or "float16".
        samples: calls on which "int8" and "int16" are calibrated, and the error of any mode is measured.
        keep_float: the layers that `quantize` leaves alone, by their modules' names or patterns with `*`.
        integer_io: "uint8", "int8" or "int16", for the file's float inputs and outputs. Or by name, one of
            those or `(dtype, scale, zero_point)`.
        input_names, output_names: a name for each tensor, or new names by the old.
        channels_last: the inputs and outputs that become (N, ..., C); True for all with four axes.
        narrow_64bit: take, compute and return 32-bit types in place of 64-bit ones.
        keep_nan: False leaves out the ops that carry NaN through pools, maxima, exp and log.
        fixed_size: whether a result whose size depends on values is padded to its bound, and gets a count. By
            default it is, if it has a bound. False gives a file that is safe only on the `Interpreter`.
        winograd: for the 3x3 convolutions of a float CPU file. True also allows tiles of 4, which are faster,
            but in which an input disturbs outputs that do not read it. False gives a slower, smaller file.
        state: "explicit", for state that each call takes and returns; or "variables", which LiteRT keeps.
        dynamic_shapes: names and bounds for the dynamic axes, as for `load`.
        verify: compare the file with the program at several sizes.

    Raises:
        LoweringError: some ops cannot be expressed by LiteRT's builtin ops.
    """
    from hlo_export.artifacts.loading import as_programs  # it imports JAX, which running a file does not need
    from hlo_export.linking import linked

    packages.schema()
    chosen = target_named(target)
    if buckets and "buckets" not in chosen.own_options:
        raise ExportError('buckets are for the targets "gpu" and "web"; this one needs none')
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
        state=state,
    )
    model = convert(linked(as_programs(source, DEFAULT_SIGNATURE, dynamic_shapes)), options, chosen)
    if verify:
        from hlo_export.verification import verify_conversion  # it imports torch

        verify_conversion(model)
    return model
