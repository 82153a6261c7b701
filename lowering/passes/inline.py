"""Replacing composites by their decompositions."""

from collections.abc import Callable

from lowering.ir import Builder, Module, Op, Tensor
from lowering.passes.rewriter import Patterns, Rewriter


def inline_chosen(module: Module, is_chosen: Callable[[Op], bool]) -> Module:
    if not any(op.name == "composite" and is_chosen(op) for op in module.main.walk()):
        return module
    patterns = Patterns()

    @patterns.on("composite")
    def decompose(r: Rewriter, op: Op, *operands: Tensor) -> list[Tensor] | None:
        # The ops in a composite of the user's have source lines of their own.
        return r.inline(op.regions[0], operands, relocate=op.is_users_composite) if is_chosen(op) else None

    return Rewriter(Builder(module.sizes), patterns).run(module)


def inline_composites(module: Module) -> Module:
    return inline_chosen(module, lambda op: True)


def inline_our_composites(module: Module) -> Module:
    return inline_chosen(module, lambda op: not op.is_users_composite)


def inline_user_composites(module: Module) -> Module:
    """Return `module` as if the user had asked for none, so that it is optimised in the same way."""
    return inline_chosen(module, lambda op: op.is_users_composite)
