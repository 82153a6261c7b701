"""What `inspect` shows."""

import collections
from typing import Any

from hlo_export.artifacts.program import Program
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.interface.signature import Signature
from shape_inference import format_condition


def _signature_json(signature: Signature) -> dict[str, Any]:
    data = signature.to_json()
    dims = [{key: dim[key] for key in ("name", "min", "max")} for dim in data["dims"]]
    tensors = {key: data[key] for key in ("inputs", "state", "outputs", "requirements")}
    task = {"task": signature.task.name, "labels": signature.task.labels} if signature.task else {}
    return {**task, **tensors, "dims": dims, "limits": signature.coverage.to_json()["limits"]}


def _contents(program: Program) -> tuple[dict[str, int], dict[str, int]]:
    module = program.polymorphic
    ops = collections.Counter(op.kind for op in module.main.ops)
    del ops["constant"], ops["size"]
    weights = module.weights.values()
    elements, size = sum(x.size for x in weights), sum(x.nbytes for x in weights)
    totals = {"tensors": len(weights), "elements": elements, "bytes": size}
    return dict(ops.most_common()), totals


def to_json(artifact: Program | TFLiteModel) -> dict[str, Any]:
    if isinstance(artifact, Program):
        ops, weights = _contents(artifact)
        details = {"format": "stablehlo", "dynamism": artifact.dynamism, "ops": ops, "weights": weights}
    else:
        signatures = {name: _signature_json(each) for name, each in artifact.signatures.items()}
        details = {"format": "tflite", **artifact.report().to_json(), "signatures": signatures}
    return {**details, **_signature_json(artifact.signature)}


def _section(title: str, entries: Any) -> list[str]:
    return [f"{title}:", *(f"  {printable(str(entry))}" for entry in entries)] if entries else []


def printable(text: str) -> str:
    """A name from a file must not be able to steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _signature_lines(signature: Signature) -> list[str]:
    sizes = signature.sizes
    dims = [f"{dim} (from values)" if dim.value_dependent else str(dim) for dim in sizes.dims.values()]
    lines = []
    if task := signature.task:
        lines.append(
            printable(f"task: {task.name}" + (f", {len(task.labels)} labels" if task.labels else ""))
        )
    lines += _section("inputs", signature.inputs) + _section("state", signature.state)
    lines += _section("outputs", signature.outputs)
    return lines + _section("dims", dims + [format_condition(each.condition) for each in sizes.requirements])


def to_text(artifact: Program | TFLiteModel) -> str:
    if isinstance(artifact, Program):
        ops, weights = _contents(artifact)
        listed = ", ".join(f"{count} {name}" for name, count in ops.items())
        totals = "{tensors} tensors, {elements:,} elements, {bytes:,} bytes".format(**weights)
        lines = [f"StableHLO, {artifact.dynamism}", *_signature_lines(artifact.signature)]
        lines += _section("limits", artifact.signature.limits)
        return "\n".join([*lines, f"ops: {listed or 'none'}", f"weights: {totals}"])
    lines = []
    for name, signature in artifact.signatures.items():
        lines += [f"TFLite, signature {name}", *_signature_lines(signature)]
    return "\n".join([*lines, *map(printable, str(artifact.report()).splitlines())])
