"""The marks of `StableHLOCompositeBuilder`. Each returns its tensor, and is called once for each."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lowering.aten.context import Context
from lowering.aten.refs import Ref
from lowering.aten.user_ops.outlining import UserOp, outline
from lowering.ir import Graph, Op, Tensor, Unsupported
from lowering.ir.user_ops import composite_name, encode_attributes

MARKS = frozenset({"xla::mark_tensor", "litert_torch::mark_tensor", "hlo_export::mark_tensor"})


@dataclass(frozen=True)
class _Marked:
    ref: Ref  # what the mark returned
    value: Tensor  # for an input its boundary, and for an output the value that was marked


@dataclass(frozen=True)
class _Instance:
    """One use of a builder. Its marks are by position."""

    graph: Graph
    first: Op | None = None  # the boundary that was made first
    inputs: Mapping[int, _Marked] = field(default_factory=dict)
    outputs: Mapping[int, _Marked] = field(default_factory=dict)


def has_open_marks(b: Context) -> bool:
    """Whether some inputs are marked whose outputs are still to come."""
    return any(not instance.outputs for instance in b.marks.values())


def mark(b: Context, given: Mapping[str, Any]) -> Ref:
    name = composite_name(given["name"])
    key = name, given["id"]
    instance = b.marks.get(key)
    if instance is None or (instance.outputs and (given["is_input"] or given["pos"] in instance.outputs)):
        instance = _Instance(b.graph)  # a builder that a module keeps is used again
    if instance.graph is not b.graph:
        raise Unsupported("only some of its marks are inside a loop or branch", "put all on one side")
    ref = given["x"].alias()
    if given["is_input"]:
        value = b.boundary(ref.read())
        ref.stand_in(value)
        # torch_xla counts from 0 again if `mark_inputs` is called twice.
        position = given["pos"] if given["pos"] not in instance.inputs else max(instance.inputs) + 1
        inputs = {**instance.inputs, position: _Marked(ref, value)}
        b.marks[key] = replace(instance, first=instance.first or value.op, inputs=inputs)
    else:
        instance = replace(instance, outputs={**instance.outputs, given["pos"]: _Marked(ref, ref.read())})
        b.marks[key] = instance
        _close(b, instance, UserOp(name, _attributes(given.get("attr"))))
    return ref


def _attributes(serialised: Any) -> str:
    """Our builder passes JSON, and the others pass pairs."""
    is_json = isinstance(serialised, str)
    return encode_attributes(json.loads(serialised) if is_json else dict(serialised or ()))


def _close(b: Context, instance: _Instance, wanted: UserOp) -> None:
    """Add the composite for the outputs so far. It replaces the one with fewer, which is then pruned."""
    inputs = [marked for _, marked in sorted(instance.inputs.items())]
    outputs = [marked for _, marked in sorted(instance.outputs.items())]
    start = b.graph.ops.index(instance.first) if instance.first else 0
    results = outline(b, wanted, start, [x.value for x in inputs], [x.value for x in outputs])
    for marked, result in zip(outputs, results, strict=True):
        current = marked.ref.read()
        if current is marked.value or (current.op and current.op.kind == wanted.name):
            marked.ref.stand_in(result)
    for marked in inputs:
        if marked.value.op and marked.ref.read() is marked.value:
            marked.ref.stand_in(marked.value.op.operands[0])
