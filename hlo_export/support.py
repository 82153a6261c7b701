"""Asking whether a model will convert."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.export import ExportedProgram

from hlo_export.errors import CaptureError, LoweringError
from hlo_export.export import export_to_stablehlo
from lowering.ir import Location, Obstacle


def check_support(
    model: Callable[..., Any] | ExportedProgram,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    rules: Mapping[Any, Callable[..., Any]] | None = None,
    composites: Mapping[Any, Any] | None = None,
    custom_calls: Mapping[Any, Any] | Iterable[Any] | None = None,
) -> list[Obstacle]:
    """List all that would stop `export_to_stablehlo`, without raising an error or compiling anything.

    Args:
        model, args, kwargs, dynamic_shapes, rules, composites, custom_calls: as for `export_to_stablehlo`.

    Returns:
        The obstacles, or an empty list if the model converts. Each has an `op`, a `reason`, a `fix` and a
        `location` in the model's source. A model that cannot be traced gives one, whose `op` is empty.
    """
    try:
        export_to_stablehlo(
            model,
            args,
            kwargs,
            dynamic_shapes=dynamic_shapes,
            rules=rules,
            composites=composites,
            custom_calls=custom_calls,
        )
    except LoweringError as error:
        return error.obstacles
    except CaptureError as error:
        reason, _, fix = str(error).partition("\n  fix: ")
        return [Obstacle(Location(), reason, fix)]
    return []
