"""Writing programs as a TensorFlow SavedModel: an XlaCallModule op for each, and weights as variables."""

import dataclasses
import functools
import hashlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hlo_export.artifacts.loading import Source, as_programs
from hlo_export.artifacts.methods import with_distinct_state
from hlo_export.artifacts.program import Program
from hlo_export.artifacts.tflite.description import tensor_names
from hlo_export.errors import ExportError
from hlo_export.interface.atomic import atomic_folder
from hlo_export.interface.formats import FolderFormat
from hlo_export.linking import linked
from hlo_export.runtime.xla.targets import FOR_ANY_DEVICE
from lowering.ir import Graph, Module, Op, Tensor
from lowering.ir.names import claim
from lowering.ir.paths import portable_text
from lowering.ir.stages import run_passes
from lowering.library.extras import optional
from lowering.mlir.bytecode import to_bytecode
from lowering.passes.custom_calls import refuse_custom_calls
from lowering.passes.padding.partial import pad_dims, padded_axes
from shape_inference import names_in

SERVING = "serving_default"
_CONVENTION = 9  # XlaCallModule's version, which TensorFlow has read since 2.15
_PARTS = ("saved_model.pb", "fingerprint.pb", "assets", "variables", "variables/variables.index")


def _parts(folder: Path) -> set[Path]:
    if not (folder / "saved_model.pb").is_file():
        return set()
    return {*(folder / name for name in _PARTS), *folder.glob("variables/variables.data-?????-of-?????")}


SAVED_MODEL = FolderFormat("a SavedModel", ".savedmodel", _parts)


def to_saved_model(
    program: "Program | Source | Mapping[str, Program | Source]",
    path: str | os.PathLike[str],
    *,
    serving_key: str = SERVING,
    function_alias: str = "",
) -> None:
    """Write a folder that TensorFlow alone loads, and serves at every size. See docs/serving.md#savedmodel.

    Args:
        program: a `Program`, or whatever `load` takes. Or a dict of those, by the name of their signature.
        path: the folder to write.
        serving_key: the name of the signature, if there is one program.
        function_alias: a name by which TensorFlow's tools find the function of the first program.
    """
    tf = optional("tensorflow", "tensorflow")
    programs = with_distinct_state(linked(as_programs(program, serving_key)))
    root, weights = tf.Module(), _Weights(tf)
    root.functions, root.state, signatures = [], {}, {}
    for name, each in programs.items():
        refuse_custom_calls(each.polymorphic, "TensorFlow")
        function, signatures[name] = _functions(tf, each, weights)
        root.functions.append(function)
        state_names = each.signature.ports.parameters(tensor_names(each.signature, {})[0]).state
        for key, array in each.polymorphic.state.items():
            if state_names[key] not in root.state:
                root.state[state_names[key]] = tf.Variable(array)
    root.f, root.weights = root.functions[0], weights.variables
    if root.state:
        read = tf.function(lambda: {name: x.value() for name, x in root.state.items()}, autograph=False)
        signatures.setdefault("initial_state", read.get_concrete_function())
    options = tf.saved_model.SaveOptions(
        function_aliases={function_alias: root.f} if function_alias else None
    )
    with atomic_folder(path, SAVED_MODEL) as folder:
        tf.saved_model.save(root, str(folder), signatures, options)


class _Weights:
    """A variable for each weight. Equal ones have the same."""

    def __init__(self, tf: Any) -> None:
        self._tf = tf
        self._known: dict[tuple[Any, ...], Any] = {}

    @property
    def variables(self) -> list[Any]:
        return list(self._known.values())

    def variable(self, array: np.ndarray) -> Any:
        digest = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()
        key = array.dtype, array.shape, digest
        if key not in self._known:
            self._known[key] = self._tf.Variable(array, trainable=False)
        return self._known[key]


def _functions(tf: Any, program: Program, weights: _Weights) -> tuple[Any, Any]:
    """Return a function that gives a list, and a signature that gives a dict."""
    module, (inputs, outputs) = program.polymorphic, tensor_names(program.signature, {})
    specs = [
        tf.TensorSpec(_shape(x), x.element, name)
        for x, name in zip(module.main.parameters, _keywords(inputs), strict=True)
    ]
    function = tf.function(_caller(tf, weights, module), input_signature=specs, autograph=False)
    serve = tf.function(lambda *given: dict(zip(outputs, function(*given), strict=True)), autograph=False)
    return function, serve.get_concrete_function(*specs)


def _keywords(names: Sequence[str]) -> list[str]:
    """TensorFlow names an op after each input. Those names have few characters, and it ignores their case."""
    keywords, taken = [], set[str]()
    for name in names:
        keyword = re.sub(r"[^\w.\-/]", "_", name, flags=re.ASCII)
        if not keyword[0].isalnum():
            keyword = f"input{keyword}"
        free = claim(keyword.lower(), taken, functools.partial("{}_{}".format, keyword.lower()))
        keywords.append(keyword + free[len(keyword) :])
    return keywords


def _shape(x: Tensor) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in x.shape]


def _compilable(module: Module) -> tuple[Module, Mapping[int, Sequence[int]], list[Op]]:
    """With the true sizes of the outputs that are padded, and the flag of each check, as further results."""
    module = run_passes("saved-model", FOR_ANY_DEVICE, module)
    counted = [dim for dim in module.sizes.dims.values() if dim.value_dependent]
    in_shapes = names_in(*(size for op in module.main.walk() for x in op.results for size in x.shape))
    if unbounded := [dim.name for dim in counted if dim.max is None and dim.name in in_shapes]:
        raise ExportError(
            f"XLA needs a bound for {unbounded[0]}, a size that depends on values\n  fix: give each Dim a max"
        )
    axes = padded_axes(module, names := [dim.name for dim in counted])
    module = pad_dims(module, names, axes, {}) if counted else module
    main = module.main
    checks = [op for op in main.ops if op.name == "check"]
    graph = Graph(main.parameters, main.ops, [*main.results, *(check.operands[0] for check in checks)])
    return dataclasses.replace(module, main=graph), axes, checks


def _caller(tf: Any, weights: _Weights, module: Module) -> Callable[..., list[Any]]:
    xla, count = optional("tensorflow.compiler.tf2xla.python.xla", "tensorflow"), len(module.main.results)
    module, padded, checks = _compilable(module)
    variables = list(map(weights.variable, module.weights.values()))
    code, results = to_bytecode(module, weights_as_arguments=True, precision="highest"), module.main.results

    def call(*inputs: Any) -> list[Any]:
        values = xla.call_module(
            [*inputs, *variables],
            version=_CONVENTION,
            module=code,
            Tout=[x.element for x in results],
            Sout=list(map(_shape, results)),
            platforms=["CPU"],
            disabled_checks=[xla.call_module_disable_check_platform()],  # the module suits any
        )
        outputs, sizes, flags = (
            values[:count],
            values[count : count + len(padded)],
            values[count + len(padded) :],
        )
        for (place, axes), true_sizes in zip(padded.items(), sizes, strict=True):
            extents = [
                true_sizes[axes.index(axis)] if axis in axes else -1 for axis in range(results[place].rank)
            ]
            outputs[place] = tf.slice(outputs[place], [0] * len(extents), extents)
        asserts = [
            tf.debugging.Assert(ok, [portable_text(check.attributes["message"])])
            for ok, check in zip(flags, checks, strict=True)
        ]
        with tf.control_dependencies(asserts):
            return list(map(tf.identity, outputs))

    return call
