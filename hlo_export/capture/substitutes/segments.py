"""transformers' list of segments, which no file can return."""

from typing import Any, NoReturn

from hlo_export.capture.tracing.tensors import Traced
from lowering.aten.refs import leaves_of


def refuse(*args: Any, **kwargs: Any) -> NoReturn:
    """Tracing it would take a path for each set of segments, and fail only after many minutes."""
    traced = next(x for x in leaves_of((args, kwargs)) if isinstance(x, Traced))
    raise traced.content.tracer.b.refusal(
        "compute_segments builds a Python list with a dict for each segment that it finds",
        "use post_process_semantic_segmentation, or return the masks and list the segments outside",
    )
