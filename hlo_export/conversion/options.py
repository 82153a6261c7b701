"""What the user chooses for one conversion, besides its target."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

# A name for each tensor in order, or new names by the old.
Names: TypeAlias = Sequence[str] | Mapping[str, str] | None
# The values of each Dim at which to store a static signature.
BucketSizes: TypeAlias = Mapping[str, Iterable[int]] | None
# Each sample is a tensor, a tuple of positional arguments or a dictionary of keyword arguments.
Samples: TypeAlias = Iterable[Any] | Mapping[str, Iterable[Any]] | None
# A dtype for all the float inputs and outputs; or by name, a dtype or `(dtype, scale, zero_point)`.
IntegerIO: TypeAlias = Any


@dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    """`to_tflite` describes each option. There, `mode` is `quantize` and `narrow` is `narrow_64bit`."""

    mode: str | None = None
    samples: Samples = None
    write_samples: Callable[[Any], None] | None = None  # no choice: has a `TFLiteModel` generate some texts
    input_names: Names = None
    output_names: Names = None
    channels_last: bool | Collection[str] = False
    narrow: bool = False
    keep_nan: bool = True
    fixed_size: bool | None = None
    buckets: BucketSizes = None
    accelerator: str = "cpu"
    keep_float: Collection[str] = ()
    integer_io: IntegerIO = None
    winograd: bool | None = False
    repack_cache: bool = True
    state: str = "explicit"
    shares_state: bool = False  # no choice: whether state of one name is one tensor in all the signatures
