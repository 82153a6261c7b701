"""A whole signature for the GPU."""

from lowering.ir import Location, LoweringError, Obstacle, Unsupported
from lowering.tflite.gpu import arithmetic, layers, movement  # noqa: F401
from lowering.tflite.gpu.conformer import HANDLERS, Conformer, NeedsSizes, compute_dtype, lifted
from lowering.tflite.gpu.ports import port_dtype, port_shape
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Node, Subgraph, Value
from lowering.tflite.profiles import Profile
from shape_inference import SizeEnv, is_static, lt, product

_ON_CPU = 'use target="cpu", or export the rest of the model without it'


def conform(main: Subgraph, sizes: SizeEnv, profile: Profile) -> Subgraph:
    """Return the subgraph in the ops, ranks and types that the accelerator takes.

    Raises:
        LoweringError: with every op that the accelerator cannot run.
    """
    for node in main.nodes:
        if node.code == "RESHAPE":  # its shape is stated anew
            del node.inputs[1:]
    main.prune()
    if not main.outputs:
        raise LoweringError([Obstacle(Location(), "it returns no tensor for the GPU to compute")])
    e = Emitter(sizes, profile)
    k = Conformer(e)
    obstacles = []
    inputs = [e.parameter(port_dtype(old.dtype), port_shape(old.shape)) for old in main.inputs]
    try:
        for old, port in zip(main.inputs, inputs, strict=True):
            k.values[old] = k.cast(k.reshape(port, lifted(port.shape)), compute_dtype(old.dtype))
        for node in main.nodes:
            e.location = node.location
            try:
                k.values[node.outputs[0]] = _conformed(k, node)
            except NeedsSizes:
                raise
            except Unsupported as error:
                obstacles.append(Obstacle(node.location, error.reason, error.fix))
                k.values.update((x, e.parameter(port_dtype(x.dtype), lifted(x.shape))) for x in node.outputs)
        outputs = [] if obstacles else [_output(k, old) for old in main.outputs]
    except Unsupported as error:
        obstacles.append(Obstacle(e.location, error.reason, error.fix))
    if obstacles:
        raise LoweringError(obstacles)
    return e.finish(inputs, outputs)


def _conformed(k: Conformer, node: Node) -> Value:
    if node.code == "WHILE":
        raise Unsupported("the GPU runs no loops, and this one has no small bound on its steps", _ON_CPU)
    if node.code in ("SHAPE", "RANGE"):
        raise NeedsSizes
    if node.code not in HANDLERS:
        raise Unsupported(f"it needs {node.code}, which the GPU accelerator lacks", _ON_CPU)
    (result,) = node.outputs
    if 0 in result.shape:
        return k.e.constant(0, compute_dtype(result.dtype))
    if not is_static(*result.shape) and not k.e.env.proves(lt(0, product(result.shape))):
        raise NeedsSizes  # no buffer can be empty
    new = HANDLERS[node.code](k, node)
    return k.cast(new, compute_dtype(result.dtype))


def _output(k: Conformer, old: Value) -> Value:
    x = k.runtime(k.e.constant(0, compute_dtype(old.dtype)) if 0 in old.shape else k.of(old))
    x = k.cast(k.reshape(x, lifted(old.shape)), port_dtype(old.dtype))
    return k.reshape(x, port_shape(old.shape))
