"""Keeping the user's custom calls from a consumer that has no kernels for them."""

from lowering.ir import LoweringError, Module, Obstacle


def refuse_custom_calls(module: Module, consumer: str = "the XLA that runs a Program") -> None:
    fix = "give bytecode() to a compiler that has it, or make it a composite, which runs by its decomposition"
    obstacles = [
        Obstacle(
            op.location, f"{consumer} has no kernel for the custom call {op.attributes['target']!r}", fix
        )
        for op in module.main.walk()
        if op.name == "custom_call"
    ]
    if obstacles:
        raise LoweringError(obstacles)
