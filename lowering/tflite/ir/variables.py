"""Keeping a signature's state inside the interpreter, in resource variables."""

from lowering.ir import Module
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import RESOURCE, Subgraph, Value
from lowering.tflite.profiles import Profile


def keep_inside(main: Subgraph, module: Module, signature: str, profile: Profile) -> None:
    """Turn the inputs and outputs of `main` that hold the state of `module` into variables."""
    initializer, before, after = (Emitter(module.sizes, profile) for _ in range(3))
    call_once = before.add_new("CALL_ONCE", [], [])
    read: dict[Value, Value] = {}  # what replaces each input that held state
    inputs = module.ports.parameters(main.inputs)
    outputs = module.ports.results(main.outputs)
    ports = zip(module.state.values(), inputs.state.values(), outputs.state.values(), strict=True)
    for number, (array, old, new) in enumerate(ports):
        name = f"{signature}.{number}"
        shape = old.shape or (1,)  # LiteRT would size a scalar's read late
        initial = initializer.constant(array.reshape(shape))
        initializer.add_new("ASSIGN_VARIABLE", [_handle(initializer, name), initial], [])
        handle = _handle(before, name)
        (stored,) = before.add_new("READ_VARIABLE", [handle], [(old.dtype, shape)]).outputs
        read[old] = before.reshape(stored, old.shape)
        after.add_new("ASSIGN_VARIABLE", [handle, after.reshape(new, shape)], [])
    call_once.subgraphs = {"initSubgraphIndex": Subgraph([], initializer.nodes, [])}
    for node in main.nodes + after.nodes:
        node.inputs = [read.get(value, value) for value in node.inputs]
    # The writes come last, so a call that fails a check changes nothing.
    main.nodes = before.nodes + main.nodes + after.nodes
    main.inputs = inputs._replace(state={}).flat()
    main.outputs = outputs._replace(state={}).flat()


def _handle(e: Emitter, name: str) -> Value:
    return e.add_new("VAR_HANDLE", [], [(RESOURCE, ())], container="", sharedName=name).outputs[0]
