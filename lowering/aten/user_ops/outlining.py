"""Replacing ops that are lowered already by one composite or custom call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lowering.ir import Builder, Graph, Op, Tensor, Unsupported, inputs_of
from lowering.passes.rewriter import Patterns, Rewriter

_PATTERNS = Patterns()


@dataclass(frozen=True)
class UserOp:
    name: str  # of a composite, or the target of a custom call
    attributes: str  # as `encode_attributes` gives them
    is_custom_call: bool = False


class _Copier(Rewriter):
    def __init__(self, b: Builder, weights: Mapping[str, Tensor]) -> None:
        super().__init__(b, _PATTERNS)
        self.weights = weights


@_PATTERNS.on("constant")
def _weight_as_parameter(r: _Copier, op: Op) -> Tensor | None:
    return r.weights.get(op.attributes["name"])


def _weight_name(x: Tensor) -> str:
    return constant.attributes["name"] if (constant := x.made_by("constant")) else ""


def _body(b: Builder, start: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Graph:
    """Return the ops that compute `outputs` from `inputs`.

    Those before the place `start` stay outside, unless they read no input of the model: the builder may
    have reused them.
    """
    known = set(inputs)
    fixed: set[Tensor] = set()
    for op in b.graph.ops[:start]:
        if op.name != "choose" and fixed.issuperset(inputs_of(op)):
            fixed.update(op.results)
    recent = set(b.graph.ops[start:])
    found: set[Op] = set()
    pending = list(outputs)
    while pending:
        x = pending.pop()
        if x in known or x.op is None or x.op in found or _weight_name(x):
            continue
        if x.op in recent or x in fixed:
            found.add(x.op)
            pending += inputs_of(x.op)
    if any(op.name == "choose" for op in found):
        raise Unsupported("a branch begins or ends between its marks", "mark its inputs and outputs together")
    return Graph(list(inputs), [op for op in b.graph.ops if op in found], list(outputs))


def outline(
    b: Builder, wanted: UserOp, start: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Return `outputs` as the results of one op, which stands for those from the place `start` on.

    Its operands are `inputs`, and then whatever else those ops read, such as weights, in order of first use.
    An input from that place on is a `Builder.boundary`, and what it stands for becomes the operand.
    """
    recent = set(b.graph.ops[start:])
    operands = [x.op.operands[0] if x.op and x.op in recent and x.op.name == "convert" else x for x in inputs]
    body = _body(b, start, [*operands, *inputs], outputs)
    others = body.captured()
    names = set(map(_weight_name, [*operands, *others]))
    for op in body.walk():  # a loop or branch makes its own constants
        if op.name == "constant" and op.attributes["name"] not in {"", *names}:
            names.add(op.attributes["name"])
            others.append(b.constant(op.attributes["value"], name=op.attributes["name"]))
    if wanted.is_custom_call:
        types = [(x.element, x.shape) for x in outputs]
        return b.custom_call(wanted.name, [*operands, *others], wanted.attributes, types)
    body.parameters += others

    def decompose(*parameters: Tensor) -> list[Tensor]:
        named = zip(map(_weight_name, [*operands, *others]), parameters, strict=True)
        copier = _Copier(b, {name: parameter for name, parameter in named if name})
        return copier.inline(body, [*parameters[: len(inputs)], *parameters])

    return b.composite(wanted.name, [*operands, *others], {"attributes": wanted.attributes}, decompose)
