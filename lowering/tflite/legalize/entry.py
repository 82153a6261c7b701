"""A whole module as one signature, with the checks that keep its inputs within the declared sizes."""

from collections.abc import Sequence

import numpy as np
import sympy

from lowering.ir import INT32, INT64, Location, LoweringError, Module, Obstacle, Unsupported
from lowering.passes.chunks import collect_in_blocks
from lowering.passes.exactness import Exactness
from lowering.passes.gelu import find_gelus
from lowering.passes.groups import fold_groups
from lowering.tflite.gpu.entry import conform
from lowering.tflite.ir import fusion
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Subgraph, Value
from lowering.tflite.ir.kernels import first_late_node
from lowering.tflite.legalize.complex_numbers import without_complex
from lowering.tflite.legalize.legalizer import Legalizer
from lowering.tflite.legalize.views import View
from lowering.tflite.profiles import Profile
from lowering.tflite.quant.spelling import respell
from shape_inference import Condition, Requirement, all_of
from shape_inference.conditions import Comparison, fold_condition

_LARGEST_SIZE = 2**31 - 1
_OPPOSITES = {"==": "NOT_EQUAL", "!=": "EQUAL", "<=": "GREATER", "and": "LOGICAL_OR", "or": "LOGICAL_AND"}
_BAD_SIZES = "the input sizes are outside the declared ranges"


def legalize(module: Module, profile: Profile, narrow: bool, keep_nan: bool) -> Subgraph:
    """Raises `LoweringError` with every op that builtin ops cannot express."""
    declared = module.sizes
    # Builders add to the requirements what they cannot prove, and the program's own must not change.
    sizes = declared.copy()
    module = fold_groups(find_gelus(without_complex(module, sizes)), keeps_attention=True)
    main = collect_in_blocks(module).main
    c = Legalizer(sizes, profile, narrow, keep_nan)
    e, c.exact = c.e, Exactness(main, results_matter=False).ops
    try:
        inputs = [e.parameter(c.storage_dtype(x.element), x.shape) for x in main.parameters]
        c.inputs, c.results = inputs, main.results
        _guard(e, inputs, declared.requirements)
        pairs = zip(inputs, main.parameters, strict=True)
        results = c.run(main, [View.plain(e.cast(value, c.compute_dtype(x.element))) for value, x in pairs])
        outputs = []
        for view, x in zip(results, main.results, strict=True):
            e.location = x.op.location if x.op else Location()
            outputs.append(e.cast(c.dense(view), c.storage_dtype(x.element)))
        subgraph = e.finish(inputs, outputs)
        if first_late_node(subgraph):
            # A late op moves its result out of the caller's buffer, and Python cannot read it if it is empty.
            subgraph = e.finish(inputs, [e.copy(x) for x in subgraph.outputs])
    except Unsupported as error:
        c.obstacles.append(Obstacle(e.location, error.reason, error.fix))
    if c.obstacles:
        raise LoweringError(c.obstacles)
    fusion.fuse(e, subgraph)
    if profile.is_integer:
        return respell(subgraph, sizes, profile)
    return conform(subgraph, sizes, profile) if profile.is_gpu else subgraph


def _guard(e: Emitter, inputs: Sequence[Value], requirements: Sequence[Requirement]) -> None:
    """The bare runtime resizes any axis to anything, so the graph itself refuses what is not declared."""
    dims = e.sizes.read_dims(inputs)
    if not dims or not e.profile.has_checks:
        return
    actual = e.concatenate([e.sizes.shape_of(x) for x in inputs if x.rank])
    expected = e.sizes.vector([size for x in inputs for size in x.shape])
    values = e.concatenate([e.reshape(value, [1]) for value in dims.values()])
    spans = [e.env.dims[name].span for name in dims]
    low, high = (e.integers(np.clip(ends, 0, _LARGEST_SIZE)) for ends in zip(*spans, strict=True))
    smaller = e.concatenate([actual, expected, low, values])
    larger = e.concatenate([expected, actual, values, high])
    e.fail_if(e.binary("GREATER", smaller, larger), _BAD_SIZES)
    if requirements:
        e.fail_if(_breaks(e, all_of(*(requirement.condition for requirement in requirements))), _BAD_SIZES)
    for name, value in dims.items():  # only from here on may the converter rely on the ranges
        least, most = e.env.dims[name].span
        value.span = (max(least, 0), min(most, _LARGEST_SIZE))


def _breaks(e: Emitter, condition: Condition) -> Value:
    """Return a bool scalar that is true where `condition` does not hold."""

    def compare(each: Comparison) -> Value:
        sizes = each.left, each.right
        numbers = sympy.Tuple(*sizes).atoms(sympy.Integer)
        dtype = INT64 if any(abs(number) > _LARGEST_SIZE for number in numbers) else INT32
        sides = [e.sizes.computed(size, dtype) for size in sizes]
        return e.binary(_OPPOSITES[each.relation], *sides)

    return fold_condition(condition, compare, lambda word, x, y: e.binary(_OPPOSITES[word], x, y))
