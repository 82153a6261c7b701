"""Keeping a signature's state inside the interpreter, in resource variables."""

from lowering.ir import Module
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import RESOURCE, Subgraph, Value
from lowering.tflite.profiles import Profile


def keep_inside(main: Subgraph, module: Module, signature: str, profile: Profile) -> None:
    """Turn the inputs and outputs of `main` that hold the state of `module` into variables."""
    start, before, after = (Emitter(module.sizes, profile) for _ in range(3))
    filling, read = before.add_new("CALL_ONCE", [], []), {}
    inputs, outputs = module.ports.parameters(main.inputs), module.ports.results(main.outputs)
    ports = zip(module.state.values(), inputs.state.values(), outputs.state.values(), strict=True)
    for number, (array, old, new) in enumerate(ports):
        name, shape = f"{signature}.{number}", old.shape or (1,)  # LiteRT would size a scalar's read late
        start.add_new("ASSIGN_VARIABLE", [_handle(start, name), start.constant(array.reshape(shape))], [])
        handle = _handle(before, name)
        (stored,) = before.add_new("READ_VARIABLE", [handle], [(old.dtype, shape)]).outputs
        read[old] = before.reshape(stored, old.shape)
        after.add_new("ASSIGN_VARIABLE", [handle, after.reshape(new, shape)], [])
    filling.subgraphs = {"initSubgraphIndex": Subgraph([], start.nodes, [])}
    for node in main.nodes + after.nodes:
        node.inputs = [read.get(value, value) for value in node.inputs]
    # The writes come last, so a call that fails a check changes nothing.
    main.nodes = before.nodes + main.nodes + after.nodes
    main.inputs, main.outputs = inputs._replace(state={}).flat(), outputs._replace(state={}).flat()


def _handle(e: Emitter, name: str) -> Value:
    return e.add_new("VAR_HANDLE", [], [(RESOURCE, ())], container="", sharedName=name).outputs[0]
