"""The packages of optional extras, imported on first use."""

import importlib
from types import ModuleType

from shape_inference import ExportError


class MissingExtra(ExportError, ImportError):
    """A package of an optional extra is not installed."""


def optional(name: str, extra: str) -> ModuleType:
    """Import the module `name`, or tell the user to install `extra`."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingExtra(
            f"this needs the package {error.name or name}: pip install 'hlo-export[{extra}]'"
        ) from error
