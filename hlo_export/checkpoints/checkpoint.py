"""A model, with what its library says about it."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from hlo_export.errors import ExportError

_MOST_NAMED = 6


@dataclass(frozen=True)
class Checkpoint:
    model: Any
    weights: Any = None  # torchvision's, which hold the preset and the labels
    is_random: bool = False
    untrained: Collection[str] = ()  # the weights that it lacks

    def require_trained(self, used: Collection[str]) -> None:
        """Many checkpoints lack a weight that only training reads, so only those in use count.

        `used` are the weights of a module that holds this one as `model`.
        """
        if random := {name for name in self.untrained if f"model.{name}" in used}:
            raise ExportError(
                f"the checkpoint lacks {some(random)}, which would be exported with random values\n"
                "  fix: give --model-class the class that it was trained as, or fine-tune it first"
            )


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """So that `verify` builds the same model as `export` did."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def some(names: Iterable[str]) -> str:
    first, rest = sorted(names)[:_MOST_NAMED], sorted(names)[_MOST_NAMED:]
    return ", ".join(first) + (f" and {len(rest)} more" if rest else "")
