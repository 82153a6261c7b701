"""torchvision's `MultiScaleRoIAlign` works out its scales at its first call, and keeps them for good."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hlo_export.capture import trees
from hlo_export.capture.eager import scratch_state
from hlo_export.capture.patches import Patches
from hlo_export.capture.roots import Root, named_modules

Settings = Sequence[tuple[torch.nn.Module, str, Any]]  # each pooler, with an attribute and its value


def first_settings(model: Root, example: Any) -> Settings:
    """Return what a call on the `example`, as `(args, kwargs)`, leaves in the poolers that have had none."""
    kind = getattr(sys.modules.get("torchvision.ops.poolers"), "MultiScaleRoIAlign", ())
    poolers = [each for _, each in named_modules(model) if isinstance(each, kind) and each.scales is None]
    if not poolers:
        return []
    args, kwargs = trees.cloned(example)
    with scratch_state(model):
        with contextlib.suppress(Exception):  # the trace meets it too, and explains it
            model(*args, **kwargs)
        return [(each, name, getattr(each, name)) for each in poolers for name in ("scales", "map_levels")]


@contextlib.contextmanager
def primed(settings: Settings) -> Iterator[None]:
    with Patches() as patches:
        for setting in settings:
            patches.set(*setting)
        yield
