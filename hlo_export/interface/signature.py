"""What a program takes and returns, and checking a call against that."""

import functools
import json
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hlo_export.errors import FormatError, ShapeError
from hlo_export.interface import nesting
from hlo_export.interface.coverage import Coverage, Limit
from hlo_export.interface.task import Task
from lowering.ir import Calling, Module, Ports, Tensor, dtypes
from lowering.ir.paths import portable_sizes
from shape_inference import Shape, SizeEnv, evaluate, format_shape, parse_shape
from shape_inference.solving import ShapeSolver

SEED = "hlo_export.seed"  # the name of the state that random ops draw from
GENERATION = "generation"  # the key of the notes that a program for generation carries
LOOKAHEAD = "lookahead"  # the name of the optional program for generation that checks guessed tokens
FEATURES = "features"  # the name of the program for generation that computes a spectrogram
METHOD = "method"  # the key of the name of the model's method that a program was exported from
_GROUPS = ("inputs", "state", "outputs")


def _addresses(x: Any) -> np.ndarray:
    """An array at the addresses of `x`, never to be read. A copy from a GPU would share nothing."""
    if not dtypes.is_torch_tensor(x) or not (x.is_cpu or x.is_cuda) or not x.numel():
        return dtypes.to_numpy(x)
    interface = {
        "data": (x.data_ptr(), True),
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.element_size() for stride in x.stride()),
        "typestr": f"|V{x.element_size()}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__={**interface, "version": 3}))


@dataclass(frozen=True)
class TensorSpec:
    name: str
    element: np.dtype
    shape: Shape

    @classmethod
    def each(cls, tensors: Iterable[tuple[str, Tensor]]) -> list["TensorSpec"]:
        return [cls(name, x.element, x.shape) for name, x in tensors]

    @property
    def dtype(self) -> Any:
        """The element type as torch's."""
        return dtypes.torch_dtype(self.element)

    def __str__(self) -> str:
        return f"{self.name}: {self.element.name}[{format_shape(self.shape)}]"

    def to_json(self) -> dict[str, str]:
        return {"name": self.name, "dtype": self.element.name, "shape": format_shape(self.shape)}

    @classmethod
    def from_json(cls, data: Any, sizes: SizeEnv) -> "TensorSpec":
        shape = tuple(map(sizes.known, parse_shape(data["shape"])))
        return cls(str(data["name"]), dtypes.parse(data["dtype"]), shape)


@dataclass(frozen=True)
class Signature:
    sizes: SizeEnv
    inputs: Sequence[TensorSpec]
    state: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    calling: Calling
    coverage: Coverage = field(default_factory=Coverage)
    generation: str = field(default="", repr=False)
    method: str = ""
    task: Task | None = field(default=None, repr=False)

    @property
    def limits(self) -> Sequence[Limit]:
        """Where it serves less than was declared."""
        return self.coverage.limits

    @functools.cached_property
    def parsed_generation(self) -> Any:
        """With a tokenizer in it, parsing takes as long as several tokens do."""
        return json.loads(self.generation)

    @classmethod
    def of(cls, module: Module) -> "Signature":
        try:
            coverage = Coverage.of(module)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise FormatError(f"the program's signature is malformed: {error!r}") from error
        inputs = TensorSpec.each(zip(module.inputs, module.parameters.inputs, strict=True))
        outputs = TensorSpec.each(zip(module.calling.output_names, module.results.outputs, strict=True))
        state = TensorSpec.each(module.parameters.state.items())
        return cls(
            module.sizes,
            inputs,
            state,
            outputs,
            module.calling,
            coverage,
            module.metadata.get(GENERATION, ""),
            module.metadata.get(METHOD, ""),
            Task.of(module),
        )

    @functools.cached_property
    def ports(self) -> Ports:
        inputs, state = ([spec.name for spec in specs] for specs in (self.inputs, self.state))
        return Ports(inputs, state, self.calling.output_names, self.calling.mutated_inputs)

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})"

    def to_json(self) -> dict[str, Any]:
        tensors = {key: [spec.to_json() for spec in getattr(self, key)] for key in _GROUPS}
        coverage = {"coverage": self.coverage.to_json()} if self.coverage else {}
        notes = {key: text for key, text in ((GENERATION, self.generation), (METHOD, self.method)) if text}
        task = {"task": self.task.to_json()} if self.task else {}
        sizes = portable_sizes(self.sizes).to_json()
        return {**sizes, **tensors, "calling": self.calling.to_json(), **coverage, **notes, **task}

    @classmethod
    def from_json(cls, data: Any) -> "Signature":
        sizes = SizeEnv.from_json(data)
        try:
            inputs, state, outputs = ([TensorSpec.from_json(x, sizes) for x in data[key]] for key in _GROUPS)
            calling = Calling.from_json(data["calling"], len(inputs))
            return cls(
                sizes,
                inputs,
                state,
                outputs,
                calling,
                Coverage.from_json(data.get("coverage")),
                str(data.get(GENERATION, "")),
                str(data.get(METHOD, "")),
                Task.from_json(data.get("task")),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise FormatError(f"the signature is malformed: {error!r}") from error

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        calling = self.calling
        if len(args) > len(calling.positional):
            raise ShapeError(
                f"got {len(args)} positional arguments, but takes ({', '.join(calling.positional)})"
            )
        given = dict(zip(calling.positional, args, strict=False))
        for name, value in kwargs.items():
            if name in given or name not in calling.arguments:
                known = ", ".join(calling.arguments)
                problem = "was given twice" if name in given else f"is not one of {known}"
                raise ShapeError(f"the argument {name!r} {problem}")
            given[name] = value
        return given

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors or arrays of a call, in the order of `inputs`."""
        given, found = self._by_name(args, kwargs), [None] * len(self.inputs)
        for name, tree in self.calling.arguments.items():
            if name in given:
                nesting.flatten_into(found, tree, given[name], name, self._is_all_floats)
            elif "constant" not in tree:
                raise ShapeError(f"the argument {name!r} is missing")
            elif name in self.calling.required:
                raise ShapeError(
                    f"the argument {name!r} is missing: it was fixed to {tree['constant']!r} at export, "
                    "which is not the model's default\n  fix: pass it, or export without it"
                )
        return found

    def arguments(
        self, tensors: Sequence[Any], example: Any = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `flatten`. An `example`, as `(args, kwargs)`, lends its constants."""
        values = [t.shape[0] if i in self._int_inputs else t for i, t in enumerate(tensors)]
        given, named = self._by_name(*example) if example else {}, {}
        for name, tree in self.calling.arguments.items():
            if name in given:
                named[name] = nesting.unflatten(tree, values, given[name])
            else:
                named[name] = nesting.unflatten(tree, values)
        return tuple(named.pop(name) for name in self.calling.positional), named

    def _require_apart(self, tensors: Sequence[Any]) -> None:
        """A program writes its inputs at the end, so the others would not see the write, as in PyTorch."""
        if not self.calling.mutated_inputs:
            return
        arrays = list(map(_addresses, tensors))
        for index in self.calling.mutated_inputs:
            for other, array in enumerate(arrays):
                if other != index and np.shares_memory(arrays[index], array):
                    raise ShapeError(
                        f"{self.inputs[index].name}: the model changes it, and it shares memory with "
                        f"{self.inputs[other].name}\n  fix: clone one"
                    )

    @functools.cached_property
    def _is_all_floats(self) -> bool:
        """Then no dtype shows whether a constant was an int or a float."""
        return all(dtypes.is_float(spec.element) for spec in (*self.inputs, *self.outputs))

    @functools.cached_property
    def _int_inputs(self) -> set[int]:
        return self.calling.int_inputs

    @functools.cached_property
    def solver(self) -> ShapeSolver:
        return ShapeSolver(self.sizes, self.ports.inputs, [spec.shape for spec in self.inputs])

    def check(self, tensors: Sequence[Any]) -> dict[str, int]:
        """The Dims' values for these inputs. Raises `ShapeError` if a dtype or a shape is wrong."""
        for spec, tensor in zip(self.inputs, tensors, strict=True):
            if not dtypes.is_supported(tensor.dtype) or dtypes.element_of(tensor.dtype) != spec.element:
                raise ShapeError(
                    f"{spec.name}: has dtype {dtypes.name_of(tensor.dtype)}, but must be {spec.element}"
                )
        self._require_apart(tensors)
        return self.solver.solve([tensor.shape for tensor in tensors])

    def shapes_at(self, dims: Mapping[str, int]) -> list[tuple[int, ...]]:
        return [tuple(evaluate(size, dims) for size in spec.shape) for spec in self.inputs]

    def as_input(self, place: int, value: Any) -> Any:
        """One of `inputs`, for which a dynamic int may also be given as the number that it is."""
        if place in self._int_inputs and not np.shape(value):
            return nesting.int_carrier(value, self.inputs[place].name)
        return nesting.checked_tensor(value, self.inputs[place].name)
