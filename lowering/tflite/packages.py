"""The packages of the `tflite` extra, imported on first use."""

from types import ModuleType

from lowering.library.extras import optional


def extra(name: str) -> ModuleType:
    return optional(name, "tflite")


def schema() -> ModuleType:
    return extra("ai_edge_litert.schema_py_generated")


def enum_names(enum: type) -> dict[int, str]:
    """Return the names of the members of one of the schema's enums, by value."""
    return {value: name for name, value in vars(enum).items() if name.isupper()}
