"""Lowering one call of an op: by a rule, by its functional variant or by a decomposition."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import lowering.aten.rules  # noqa: F401  (registers the rules)
from lowering.aten import schemas
from lowering.aten.context import Context
from lowering.aten.internals import OpOverload, decomposition_of, meta_kernel_of, without_dynamo
from lowering.aten.numbers.proxies import Numbers
from lowering.aten.refs import Ref, leaves_of, map_leaves, read_all, refer_to_all
from lowering.aten.registry import RULES, RULES_BY_NAME, Rule, aten, overloads_named_by
from lowering.aten.resizing import RESIZES, resized
from lowering.aten.stand_ins import Decomposer
from lowering.aten.user_ops.calls import as_user_op
from lowering.aten.user_ops.marks import MARKS, mark
from lowering.aten.user_ops.options import UserOps
from lowering.ir import Tensor, Unsupported
from lowering.ir.errors import with_fix
from lowering.ir.verifier import refuse_ill_typed
from shape_inference import all_of, eq

Arguments = Mapping[str, Any]  # by schema name, with a `Ref` for each tensor
ITEMS = (aten.item.default, aten._local_scalar_dense.default)
_OF_TORCH_AO = re.compile(
    r"_?quantized::|aten::(quantize_per_|quantized_|dequantize|_make_per_\w+_quantized)"
)
_QUANTIZE_OTHERWISE = (
    'export the float model that it was made from, and call to_tflite with quantize="dynamic_int8", '
    'or with quantize="int8" and samples; or quantise that model with torchao, as docs/quantization.md shows'
)
_MOST_REENTRIES = 3


class RulesAndUserOps(dict[Any, Callable[..., Any]]):
    """What `rules=` takes, together with what `composites=` and `custom_calls=` ask for."""

    def __init__(self, rules: "Rules", composites: Any, custom_calls: Any) -> None:
        super().__init__(rules or {})
        with with_fix():
            self.user_ops = UserOps(composites, custom_calls)


Rules = Mapping[Any, Callable[..., Any]] | None


def require_dense(is_dense: bool) -> None:
    """`as_strided` addresses memory, which the graph has only for a tensor that starts a dense storage."""
    if not is_dense:
        raise Unsupported("it reads the memory of a tensor that is a view", "call contiguous() on it first")


def _targets_of(op: OpOverload, given: Arguments) -> Any:
    """The arguments that `op` writes, as it returns them."""
    targets = [given[name] for name in schemas.written_arguments(op)]
    return targets[0] if len(targets) == 1 else tuple(targets)


def _accepts(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _is_rule(function: Callable[..., Any], op: OpOverload) -> bool:
    """Return whether `function` takes the builder before the op's arguments. If not, it is a decomposition.

    Its signature is matched with the op's schema in both ways. Where defaults or `*rest` let both match,
    the name of its first parameter decides.
    """
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # one of PyTorch's built-in functions
        return False
    args, kwargs = schemas.for_rule(op, {})
    as_rule = _accepts(signature, [None, *args], kwargs)
    if as_rule != _accepts(signature, args, kwargs):
        return as_rule
    parameters = signature.parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    operand_names = ["x", "input", *(argument.name for argument in schemas.arguments_of(op)[:1])]
    if not positional or positional[0].name in operand_names:
        return False
    if positional[0].name in ("b", "builder"):
        return True
    # Neither the builder nor the op's first operand would have a default.
    return len(positional) > len(args) and all(p.default is p.empty for p in positional[:2])


class Dispatcher:
    def __init__(self, b: Context, rules: Rules = None) -> None:
        self.b, b.evaluate = b, self.evaluate
        self.numbers = Numbers(b)
        # By name, since a custom op that is defined again, as in a notebook, is another object.
        functions = (rules or {}).items()
        self._own = {
            op.name(): function for key, function in functions for op in overloads_named_by("rules", key)
        }
        self.user_ops = rules.user_ops if isinstance(rules, RulesAndUserOps) else UserOps()
        self._decomposer = Decomposer(b, self.numbers, self.call)
        self._open: list[OpOverload] = []

    def evaluate(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`call`, on plain values."""
        return read_all(self.call(op, refer_to_all(schemas.by_name(op, args, kwargs))))

    def call(self, op: OpOverload, given: Arguments) -> Any:
        """The results as `Ref`s and numbers. Those that the schema marks as views are views."""
        if self._open.count(op) > _MOST_REENTRIES:
            raise self._no_rule(op)
        self._open.append(op)
        try:
            if op.name() in MARKS:
                return mark(self.b, given)
            if (request := self.user_ops.of_op(op)) and self._open.count(op) == 1:
                lower = self._types_of if request.is_custom_call else self._call
                return as_user_op(self.b, request, op, given, functools.partial(lower, op))
            return self._call(op, given)
        finally:
            self._open.pop()

    def _types_of(self, op: OpOverload, given: Arguments) -> Any:
        """Results of the right types, for a custom call. Their values do not matter."""
        kernel = meta_kernel_of(op)
        has_lowering = (
            op.name() in self._own or op in RULES or op.name() in RULES_BY_NAME or decomposition_of(op)
        )
        if has_lowering or (kernel is None and op.namespace == "aten"):
            return self._call(op, given)
        if kernel is None:
            raise Unsupported("the types of its results are not known", "give it a kernel with register_fake")
        return self._decomposer.run(kernel, *schemas.for_rule(op, given))

    def _call(self, op: OpOverload, given: Arguments) -> Any:
        own = self._own.get(op.name()) if self._open.count(op) == 1 else None
        if own and not _is_rule(own, op):
            with without_dynamo():
                return self._decomposer.run(own, *schemas.for_rule(op, given))
        for rule in filter(None, (own, RULES.get(op) or RULES_BY_NAME.get(op.name()))):
            first_new = len(self.b.graph.ops)
            result = self._apply(rule, op, given)
            if rule is own:
                refuse_ill_typed(self.b.graph.ops[first_new:])
            if result is not NotImplemented:
                return result
        if op in RESIZES:
            return resized(self.b, given)
        if functional := schemas.functional_variant(op):
            return self._write(op, functional, given)
        if decomposition := decomposition_of(op):
            given = self._stretched(given) if torch.Tag.pointwise in op.tags else given
            names = [argument.name for argument in schemas.arguments_of(op) if not argument.kwarg_only]
            last = max((i for i, name in enumerate(names) if name in given), default=-1)
            defaults = {argument.name: argument.default_value for argument in schemas.arguments_of(op)}
            args = [given.get(name, defaults[name]) for name in names[: last + 1]]
            kwargs = {name: value for name, value in given.items() if name not in names}
            if (result := self._decomposer.run(decomposition, args, kwargs)) is not NotImplemented:
                return result
        raise self._no_rule(op)

    def _stretched(self, given: Arguments) -> Arguments:
        """PyTorch's decompositions never broadcast a dynamic axis, so one that is 1 is broadcast for them."""
        b = self.b
        tensors = {name: x.read() for name, x in given.items() if isinstance(x, Ref) and x.read().rank}
        sizes = [size for x in tensors.values() for size in x.shape if not isinstance(size, int)]
        if len(tensors) < 2 or all(b.sizes.example(size) != 1 for size in sizes):
            return given
        shape = b.broadcast_shapes(*(x.shape for x in tensors.values()))
        return {**given, **{name: Ref(b.broadcast(x, shape)) for name, x in tensors.items()}}

    def _no_rule(self, op: OpOverload) -> Unsupported:
        if _OF_TORCH_AO.match(op.name()):
            return Unsupported("it is one of torch.ao's quantised kernels", _QUANTIZE_OTHERWISE)
        reason = "it has no rule" if op == self._open[0] else f"it needs {op}, which has no rule"
        fix = f"write it with other ops, or pass rules={{torch.ops.{op}: a function that computes it}}"
        return Unsupported(f"{reason} for these arguments" if op in RULES else reason, fix)

    def _apply(self, rule: Rule, op: OpOverload, given: Arguments) -> Any:
        args, kwargs = schemas.for_rule(op, read_all(dict(given)))
        outer, self.b.mutations = self.b.mutations, {}
        try:
            result = rule(self.b, *args, **kwargs)
            for name, value in self.b.mutations.items():
                given[name].write(self.b.convert(value, given[name].read().dtype))
            if self.b.mutations and schemas.returns_written(op):
                return _targets_of(op, given)
        finally:
            self.b.mutations = outer
        if (viewed := schemas.viewed_argument(op)) is None or result is NotImplemented:
            return refer_to_all(result)
        # The schema of `to` admits a view, but it copies when the dtype changes.
        copies = op.overloadpacket.__name__ == "to" and result.dtype != given[viewed].read().dtype
        return Ref(result) if copies else self.as_views(op, given, result, lambda _: given[viewed])

    def as_views(
        self, op: OpOverload, given: Arguments, result: Any, parent_of: Callable[[int], Ref | None]
    ) -> Any:
        """Refer to each tensor of `result`, as a view of the argument that `parent_of` its position is."""
        positions = iter(range(len(leaves_of(result))))

        def again(parent: Ref, position: int, value: Any) -> Any:
            swapped = map_leaves(lambda x: Ref(value) if x is parent else x, dict(given))
            return read_all(leaves_of(self.call(op, swapped))[position])

        def refer(value: Any) -> Any:
            parent = parent_of(position := next(positions))
            if not isinstance(parent, Ref):
                return refer_to_all(value)
            return Ref(value, parent, functools.partial(again, parent, position))

        return map_leaves(refer, result)

    def _write(self, op: OpOverload, functional: OpOverload, given: Arguments) -> Any:
        names = schemas.counterparts(op, functional) or {}
        given = {**schemas.defaults_lacking_in(functional, op), **given}
        inputs = {new: given[old] for old, new in names.items() if old in given}
        targets = _targets_of(op, given)
        if inputs.get("dtype") is None and schemas.computes_in_dtype_of_out(op, functional):
            inputs["dtype"] = leaves_of(targets)[0].read().dtype
        result = self.call(functional, inputs)
        if schemas.changes_only_shape(op):
            return result
        for target, value in zip(leaves_of(targets), leaves_of(read_all(result)), strict=False):
            self._store(target, self.b.convert(value, target.read().dtype))
        if len(leaves_of(result)) > len(leaves_of(targets)):
            raise self._no_rule(op)
        return targets

    def _store(self, target: Ref, value: Tensor) -> None:
        """Eager resizes an `out=` tensor. For a view, that overwrites whatever lies next in memory."""
        old = target.read()
        if old.shape == value.shape:
            target.write(value)
            return
        fits = all_of(*map(eq, old.shape, value.shape))
        if old.rank == value.rank and self.b.sizes.holds_for_example(fits) is not False:
            if target.parent:
                self.b.agree([old], [value])
            target.write(value)
        elif target.parent and 0 not in target.root.read().shape:
            reason = f"it resizes a view, from {old} to {value}"
            raise Unsupported(reason, "give out= the result's shape, or a tensor of its own")
        else:
            target.resize(value)
