"""The errors that users see. All derive from `ExportError`."""

from typing import Any

from lowering.ir import LoweringError, Unsupported
from shape_inference import ExportError, FormatError, ShapeError

__all__ = [
    "CaptureError",
    "ExportError",
    "FormatError",
    "InputError",
    "LoweringError",
    "ShapeError",
    "SizeLimitWarning",
    "Unsupported",
    "VerificationError",
]


class CaptureError(ExportError):
    """The model cannot be traced for the declared sizes."""


class NotFoundError(FormatError, FileNotFoundError):
    """There is no file at the path."""


class InputError(ExportError, ValueError):
    """The inputs' values are invalid, such as an index out of range. Eager PyTorch fails on them too."""


class VerificationError(ExportError):
    """An artifact's results differ from PyTorch's. `report` has the error at each size."""

    report: Any = None


class SizeLimitWarning(UserWarning):
    """An export or a conversion serves less than was declared. Calls at the other sizes are refused."""


# The layers below raise some of these, and so define them. Tracebacks and pickles give the public name.
for _name in __all__:
    globals()[_name].__module__ = "hlo_export"
