"""A whole module as one signature, with the checks that keep its inputs within the declared sizes."""

from collections.abc import Sequence

import numpy as np
import sympy

from lowering.ir import INT32, INT64, Graph, Location, LoweringError, Module, Obstacle, Unsupported
from lowering.passes.exactness import Exactness
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Subgraph, Value
from lowering.tflite.ir.kernels import first_late_node
from lowering.tflite.legalize.legalizer import Legalizer
from lowering.tflite.legalize.views import View
from lowering.tflite.profiles import Profile
from shape_inference import Condition, Requirement, all_of
from shape_inference.conditions import Comparison, fold_condition

_LARGEST_SIZE = 2**31 - 1
_OPPOSITES = {"==": "NOT_EQUAL", "!=": "EQUAL", "<=": "GREATER", "and": "LOGICAL_OR", "or": "LOGICAL_AND"}
_BAD_SIZES = "the input sizes are outside the declared ranges"


def legalize(
    module: Module,
    profile: Profile,
    *,
    requirements: Sequence[Requirement],
    narrow: bool,
    keep_nan: bool,
    repack_cache: bool = True,
) -> tuple[Subgraph, Emitter]:
    """Return the module in LiteRT's builtin ops, and the emitter that made them.

    The subgraph starts by checking its inputs against the Dims' ranges and `requirements`.

    Raises:
        LoweringError: with every op that builtin ops cannot express.
    """
    c = Legalizer(module.sizes, profile, narrow=narrow, keep_nan=keep_nan)
    c.repack_cache = repack_cache
    c.exact = Exactness(module.main, results_matter=False).ops
    try:
        subgraph = _legalize_main(c, module.main, requirements)
    except Unsupported as error:
        c.obstacles.append(Obstacle(c.e.location, error.reason, error.fix))
    if c.obstacles:
        raise LoweringError(c.obstacles)
    return subgraph, c.e


def _legalize_main(c: Legalizer, main: Graph, requirements: Sequence[Requirement]) -> Subgraph:
    e = c.e
    inputs = [e.parameter(c.storage_dtype(x.element), x.shape) for x in main.parameters]
    c.inputs = inputs
    c.results = main.results
    _check_input_sizes(e, inputs, requirements)
    arguments = []
    for value, x in zip(inputs, main.parameters, strict=True):
        arguments.append(View.plain(e.cast(value, c.compute_dtype(x.element))))
    outputs = []
    for view, x in zip(c.run(main, arguments), main.results, strict=True):
        e.location = x.op.location if x.op else Location()
        outputs.append(e.cast(c.dense(view), c.storage_dtype(x.element)))
    subgraph = e.finish(inputs, outputs)
    if first_late_node(subgraph):
        # A late op moves its result out of the caller's buffer, and Python cannot read it if it is empty.
        subgraph = e.finish(inputs, [e.copy(x) for x in subgraph.outputs])
    return subgraph


def _check_input_sizes(e: Emitter, inputs: Sequence[Value], requirements: Sequence[Requirement]) -> None:
    """The bare runtime resizes any axis to anything, so the graph itself refuses what is not declared."""
    dims = e.sizes.read_dims(inputs)
    if not dims or not e.profile.has_checks:
        return
    actual = e.concatenate([e.sizes.shape_of(x) for x in inputs if x.rank])
    expected = e.sizes.vector([size for x in inputs for size in x.shape])
    values = e.concatenate([e.reshape(value, [1]) for value in dims.values()])
    spans = np.clip([e.env.dims[name].span for name in dims], 0, _LARGEST_SIZE)
    low = e.integers(spans[:, 0])
    high = e.integers(spans[:, 1])
    # One comparison tests both `actual == expected` and `low <= values <= high`.
    smaller = e.concatenate([actual, expected, low, values])
    larger = e.concatenate([expected, actual, values, high])
    e.fail_if(e.binary("GREATER", smaller, larger), _BAD_SIZES)
    if requirements:
        conditions = [requirement.condition for requirement in requirements]
        e.fail_if(_breaks(e, all_of(*conditions)), _BAD_SIZES)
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
