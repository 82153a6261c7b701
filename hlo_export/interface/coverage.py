"""How an artifact covers the declared sizes. It carries this, so that it can be shown and verified."""

import dataclasses
import inspect
import itertools
import json
import traceback
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from hlo_export.errors import SizeLimitWarning
from lowering.ir import Location, Module
from lowering.ir.paths import portable_text

_KEY = "coverage"


def format_dims(dims: Mapping[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in dims.items()) or "fixed"


def warn_about_sizes(lines: Sequence[str]) -> None:
    warn_caller(SizeLimitWarning("\n  ".join(lines)))


def warn_caller(warning: Warning) -> None:
    """Issue a warning that points at the first caller outside our packages."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    ours = itertools.takewhile(lambda name: name.startswith(("hlo_export.", "lowering.")), names)
    warnings.warn(warning, stacklevel=len(list(ours)) + 1)


def _dims_from(data: Any) -> dict[str, int]:
    return {str(name): int(value) for name, value in data.items()}


@dataclasses.dataclass(frozen=True)
class Limit:
    """Declared sizes that are not served."""

    needs: str  # a condition, in the Dims as they were declared
    origin: str  # the source line that imposes it, if one is known
    reason: str
    fails_at: Mapping[str, int] | None = None  # None where that depends on values
    shapes: Sequence[Sequence[int]] | None = None  # of the model's inputs there

    def __str__(self) -> str:
        text = f"needs {self.needs}"
        if self.fails_at:
            text += f", so not {format_dims(self.fails_at)}"
        return f"{text} ({self.origin})" if self.origin else text

    def warn(self, subject: str) -> None:
        opening = f"{subject} serves less than was declared: it {dataclasses.replace(self, origin='')}"
        warn_about_sizes([opening, *Location.parse(self.origin).excerpt(), *self.reason.splitlines()])

    @classmethod
    def from_json(cls, data: Any) -> "Limit":
        point = data["fails_at"] and _dims_from(data["fails_at"])
        shapes = data["shapes"] and [[int(size) for size in shape] for shape in data["shapes"]]
        return cls(str(data["needs"]), str(data["origin"]), str(data["reason"]), point, shapes)


@dataclasses.dataclass(frozen=True)
class Coverage:
    limits: Sequence[Limit] = ()
    paths: Sequence[Mapping[str, int]] = ()  # the Dims' values on each path, if there are several
    tests_values: bool = False  # whether the path also depends on the inputs' values

    def __bool__(self) -> bool:
        return bool(self.limits or self.paths or self.tests_values)

    def to_json(self) -> dict[str, Any]:
        limits = [
            dataclasses.replace(limit, origin=portable_text(limit.origin), reason=portable_text(limit.reason))
            for limit in self.limits
        ]
        return dataclasses.asdict(dataclasses.replace(self, limits=limits))

    @classmethod
    def from_json(cls, data: Any) -> "Coverage":
        if data is None:
            return cls()
        limits, paths = map(Limit.from_json, data["limits"]), map(_dims_from, data["paths"])
        return cls(list(limits), list(paths), bool(data["tests_values"]))

    @classmethod
    def of(cls, module: Module) -> "Coverage":
        return cls.from_json(json.loads(module.metadata.get(_KEY, "null")))

    def attached_to(self, module: Module) -> Module:
        metadata = {key: value for key, value in module.metadata.items() if key != _KEY}
        if self:
            metadata[_KEY] = json.dumps(self.to_json())
        return dataclasses.replace(module, metadata=metadata)
