"""What an export calls: a module, one of its methods, or any other function."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from hlo_export.capture.snapshot import Snapshot
from hlo_export.errors import CaptureError

Root: TypeAlias = Callable[..., Any]
T = TypeVar("T")


def method_of(model: Any, name: Any) -> Root:
    """Return what `name` calls. A module's `forward` is the module itself, so that its hooks run."""
    owner, found = None, model
    for part in name.split(".") if isinstance(name, str) and name.isprintable() else [""]:
        owner, found = found, getattr(found, part, None)
    if not callable(found) or isinstance(found, type):
        raise CaptureError(f"{type(model).__name__} has no method {name!r}")
    return owner if isinstance(owner, torch.nn.Module) and part == "forward" else found


def method_name(root: Root) -> str:
    """Return the name by which its object has a method, or nothing for any other root."""
    if not inspect.ismethod(root):
        return ""
    name = getattr(root, "__name__", "forward")
    return name if name != "forward" and getattr(root.__self__, name, None) == root else ""


def together(roots: Sequence[Any]) -> Any:
    """Return one object that leads to all, and adds nothing to the names. The first is walked first."""
    return {f"__{place}": root for place, root in reversed(list(enumerate(roots)))}


def connected(items: Sequence[T], are_linked: Callable[[T, T], bool]) -> list[list[T]]:
    """Return the groups of several items that are linked, directly or not, in their order."""
    groups: list[list[T]] = []
    for item in items:
        touched = [group for group in groups if any(are_linked(item, other) for other in group)]
        groups = [group for group in groups if group not in touched]
        groups.append(sorted([item, *itertools.chain(*touched)], key=items.index))
    return [group for group in groups if len(group) > 1]


def named_modules(root: Root) -> list[tuple[str, torch.nn.Module]]:
    """Return the modules that it holds. A function holds those in its closure and its globals."""
    owner = getattr(root, "__self__", root)
    if isinstance(owner, torch.nn.Module):
        return list(owner.named_modules())
    with contextlib.closing(Snapshot(root)) as snapshot:
        return snapshot.named_modules()
