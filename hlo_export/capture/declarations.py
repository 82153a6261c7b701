"""Reading the example inputs and `dynamic_shapes` into Dims and a shape for each input."""

import dataclasses
import enum
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.export import Dim

from hlo_export.capture import trees
from hlo_export.capture.arrays import array_of, takes_arrays, tensor_of
from hlo_export.capture.examples import made_up_inputs
from hlo_export.capture.internals import COMPILED_MODULE, DimHint, map_over_shapes
from hlo_export.capture.specs import entries_by_id
from hlo_export.capture.torchscript.arguments import signature_of
from hlo_export.errors import CaptureError
from hlo_export.interface.dims import size_of
from hlo_export.interface.fields import fields_of
from lowering.aten.internals import pytree
from shape_inference import DimRange, Shape, Size, SizeEnv, evaluate, symbol
from shape_inference.conditions import holds
from shape_inference.solving import linear_form

_LEAVES = (torch.Tensor, int, float, str, type(None), enum.Enum, torch.dtype, torch.device)


class _Int(int):
    """An int that can be told from an equal one."""


@dataclass
class Declaration:
    """The lists have an entry for each leaf of `(args, kwargs)`. An int's shape is its one value."""

    forward: inspect.Signature
    structure: Any
    leaves: list[Any]
    shapes: list[Shape | None] = field(default_factory=list)
    dims: dict[str, DimRange] = field(default_factory=dict)
    unnamed: dict[str, tuple[str, bool]] = field(default_factory=dict)  # its axis, and whether it is AUTO
    arrays: set[int] = field(default_factory=set)  # the leaves that the model takes as NumPy's arrays

    def call(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = [array_of(x) if place in self.arrays else x for place, x in enumerate(leaves)]
        return pytree.tree_unflatten(given, self.structure)

    def like_dynamic_shapes(self, entries: Sequence[Any]) -> dict[str, Any]:
        """One entry for each leaf, nested as `dynamic_shapes` is."""
        markers = [_Int(position) for position in range(len(entries))]
        args, kwargs = trees.with_dicts(pytree.tree_unflatten(_marked(self.leaves, markers), self.structure))
        found = dict(zip(map(id, pytree.tree_leaves((args, kwargs))), entries, strict=True))
        named = dict(self.forward.bind(*args, **kwargs).arguments)
        return map_over_shapes(lambda path, leaf: found.get(id(leaf)), named)


def _marked(leaves: Sequence[Any], markers: Sequence[Any]) -> list[Any]:
    return [marker if type(leaf) is int else leaf for leaf, marker in zip(leaves, markers, strict=True)]


def _is_activation(leaf: Any) -> bool:
    """Such a layer is a constant like any other, since its text tells all that it does."""
    is_stock = type(leaf).__module__ == torch.nn.ReLU.__module__ and type(leaf) is not torch.nn.RReLU
    # Weights and hooks lie in dicts.
    return is_stock and not any(callable(x) or (isinstance(x, dict) and x) for x in vars(leaf).values())


def _own_object(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().requires_grad_(leaf.requires_grad)
    return _Int(leaf) if type(leaf) is int else leaf


def _entry(model: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function whose parameters name the inputs."""
    if not isinstance(model, torch.nn.Module):
        return model
    if list(children := dict(model.named_children())) == [COMPILED_MODULE]:
        return _entry(children[COMPILED_MODULE])
    if isinstance(model, torch.jit.ScriptModule):
        if not hasattr(model, "forward"):
            raise CaptureError("the scripted module has no forward\n  fix: pass one of its methods")
        return model.forward
    has_forward = type(model).forward is not torch.nn.Module.forward or "forward" in vars(model)
    return model.forward if has_forward else model.__call__


def _signature(entry: Callable[..., Any]) -> inspect.Signature:
    try:
        return signature_of(entry)
    except ValueError:  # a builtin, such as torch.add
        return inspect.signature(lambda *args, **kwargs: None)


def _taking(parameters: inspect.Signature) -> Callable[..., None]:
    """PyTorch reads the parameters from a function, and cannot from a script."""

    def function() -> None: ...

    function.__signature__ = parameters  # type: ignore[attr-defined]
    return function


def declare(
    model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> Declaration:
    forward = _signature(_entry(model))
    if args is None and not kwargs:
        args, kwargs = made_up_inputs(dynamic_shapes)
    is_single = isinstance(args, torch.Tensor | np.ndarray) or bool(fields_of(args))
    args = (args,) if is_single else tuple(args or ())
    try:
        forward.bind(*args, **(kwargs or {}))
    except TypeError as error:
        name = "forward" if isinstance(model, torch.nn.Module) else getattr(model, "__name__", "the function")
        raise CaptureError(f"the example inputs do not fit {name}{forward}: {error}") from None
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(_taking(forward), *trees.with_dicts((args, kwargs)))
    example = args, dict(kwargs or {})
    trees.require_no_other_tensors(example)
    given, structure = trees.flatten(example)
    leaves = [_own_object(tensor_of(leaf)) for leaf in given]
    declaration = Declaration(forward, structure, [int(x) if type(x) is _Int else x for x in leaves])
    if unknown := [leaf for leaf in leaves if not (isinstance(leaf, _LEAVES) or _is_activation(leaf))]:
        raise CaptureError(
            f"the example inputs hold a {type(unknown[0]).__name__}, "
            "which is no tensor, number or known container\n"
            "  fix: pass its tensors, make it a dataclass, or register its class with pytree"
        )
    if any(isinstance(x, torch.Tensor) and (x.layout != torch.strided or x.is_nested) for x in leaves):
        raise CaptureError("the example inputs hold a sparse or nested tensor\n  fix: pass a dense one")
    specs = entries_by_id(forward, *declaration.call(leaves), dynamic_shapes)
    for leaf in leaves:
        where, spec = specs.get(id(leaf), ("", None))
        declaration.shapes.append(_shape(declaration, leaf, where, spec))
    if takes_arrays(model, example):
        declaration.arrays = {place for place, leaf in enumerate(given) if isinstance(leaf, np.ndarray)}
    return declaration


def _shape(declaration: Declaration, leaf: Any, where: str, spec: Any) -> Shape | None:
    if isinstance(leaf, _Int):
        size = _axis(declaration, int(leaf), where, where, spec)
        return None if isinstance(size, int) else (size,)
    if not isinstance(leaf, torch.Tensor):
        if spec is not None:
            raise CaptureError(f"{where}: is no tensor, so its entry in dynamic_shapes must be None")
        return None
    axes = dict(enumerate(spec)) if isinstance(spec, tuple | list) else {} if spec is None else spec
    fits = isinstance(axes, Mapping) and all(type(a) is int and -leaf.ndim <= a < leaf.ndim for a in axes)
    if not fits or (isinstance(spec, tuple | list) and len(spec) != leaf.ndim):
        raise CaptureError(
            f"{where}: has {leaf.ndim} axes, which {spec!r} in dynamic_shapes does not describe"
        )
    axes = {axis % leaf.ndim: dim for axis, dim in axes.items()}
    return tuple(
        _axis(declaration, size, f"axis {axis} of {where}", f"{where}_{axis}", axes.get(axis))
        for axis, size in enumerate(leaf.shape)
    )


def _axis(declaration: Declaration, example: int, where: str, stem: str, spec: Any) -> Size:
    dims, kind = declaration.dims, spec.type.name if isinstance(spec, DimHint) else None
    if spec is None or kind == "STATIC":
        return example
    if isinstance(spec, int) or hasattr(spec, "value"):
        if example != (wanted := getattr(spec, "value", spec)):
            raise CaptureError(f"{where} is {example} in the example, but {wanted} in dynamic_shapes")
        return example
    if kind:
        name = re.sub(r"\W+", "_", stem).strip("_")
        name = SizeEnv(dims.values()).fresh_name(name if name.isidentifier() else "size")
        size, dim = symbol(name), DimRange(name, min(example, 1) if spec.min is None else spec.min, spec.max)
        declaration.unnamed[name] = where, kind == "AUTO"
    elif isinstance(spec, Dim):
        size, dim = size_of(spec)
    else:
        raise CaptureError(f"{where}: dynamic_shapes has {spec!r}, which is not a Dim, an int or None")
    _, scale, offset = linear_form(size) or ("", 1, 0)
    value, rest = divmod(example - offset, scale)
    dim = dataclasses.replace(dim, min=max(dim.min or 0, -(offset // scale)), example=value)
    if rest or not dim.span[0] <= value <= dim.span[1]:
        raise CaptureError(
            f"{where} is {example} in the example, but must be {SizeEnv([dim]).describe(size)}"
        )
    if (earlier := dims.setdefault(dim.name, dim)).example != value:
        raise CaptureError(
            f"{where} makes {dim.name} {value}, but an earlier axis makes it {earlier.example}"
        )
    if earlier.max != dim.max or (earlier.min != dim.min and offset >= 0):
        raise CaptureError(f"two different Dims are named {dim.name!r}: {earlier}, and {dim}")
    return size


def with_roomy_examples(sizes: SizeEnv, shapes: Sequence[Shape]) -> SizeEnv:
    """Consumers first see a file at the example's sizes, and some treat an axis of 0 or 1 apart."""
    dims = dict(sizes.dims)
    for name, value in sizes.examples.items():
        axes = [n for shape in shapes for n in shape if (linear_form(n) or [""])[0] == name]
        while value < dims[name].span[1] and any(evaluate(size, {name: value}) < 2 for size in axes):
            value += 1
        point = {**SizeEnv(dims.values()).examples, name: value}
        if all(holds(requirement.condition, point) for requirement in sizes.requirements):
            dims[name] = dataclasses.replace(dims[name], example=value)
    return SizeEnv(dims.values(), sizes.requirements)
