"""An exported model."""

import contextlib
import copy
import dataclasses
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hlo_export.artifacts import bundle, pruning
from hlo_export.artifacts.artifact import Artifact
from hlo_export.artifacts.state import State
from hlo_export.errors import ExportError, ShapeError
from hlo_export.interface.coverage import Coverage
from hlo_export.interface.signature import Signature
from hlo_export.runtime.xla.buckets import BucketBounds
from hlo_export.runtime.xla.devices import CPU, Device
from hlo_export.runtime.xla.placement import device_for
from hlo_export.runtime.xla.runner import Runner
from hlo_export.runtime.xla.targets import FORMS
from lowering.ir import Module, Parameters, Results, dtypes
from lowering.ir.stages import record, run_passes
from lowering.mlir.bytecode import DEFAULT_TARGET, to_bytecode, to_text
from lowering.passes import inline
from lowering.passes.refine import refine
from shape_inference import format_condition

DYNAMISMS = tuple(FORMS)


def check_dynamism(dynamism: Any) -> None:
    if dynamism not in DYNAMISMS:
        raise ExportError(f"dynamism must be one of {', '.join(map(repr, DYNAMISMS))}, not {dynamism!r}")


@dataclass(frozen=True)
class Origin:
    """What a program was exported from, in this process."""

    model: Any
    example: Any  # as `(args, kwargs)`
    shared: Collection[str]  # the weights that lie in the model's own memory
    require_unchanged: Callable[[], None]  # raises if one of those has changed


@dataclass(frozen=True)
class Recipe:
    """How to make a program again, which it takes to share its state with another export's."""

    request: Any  # this and the record are those of a `capture.records.Export`
    record: Any
    edits: Sequence[Callable[[Module], Module]] = ()  # what was done to the module since


class Program(Artifact):
    """An exported model, from `export_to_stablehlo` or `load`. Call it as you would call the model.

    It runs on XLA, on the device of its inputs, and may be called from several threads.
    """

    def __init__(
        self,
        module: Module,
        dynamism: str = "polymorphic",
        origin: Origin | None = None,
        state: State | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        check_dynamism(dynamism)
        self._signature = Signature.of(module)
        module = self._signature.coverage.attached_to(module)  # the limits in a file may hold absolute paths
        self._module = module
        self.dynamism = dynamism
        self.origin = origin
        self.recipe = recipe
        record("program", module)
        self._form = run_passes(dynamism, FORMS[dynamism], module)
        self._buckets = BucketBounds(module.sizes, {})
        self._lock = threading.RLock()
        self._runners: dict[Device, Runner] = {}  # which `fresh` copies share
        self.shared_state = state or State(dict(module.state))

    def __repr__(self) -> str:
        sizes = self._module.sizes
        conditions = (format_condition(requirement.condition) for requirement in sizes.requirements)
        text = f"{self.dynamism} Program {self.signature}"
        if dims := ", ".join([*map(str, sizes.dims.values()), *conditions]):
            text += f" for {dims}"
        return f"<{'; limit: '.join([text, *map(str, self.signature.limits)])}>"

    @property
    def signature(self) -> Signature:
        return self._signature

    @property
    def polymorphic(self) -> Module:
        """The graph that every other form is made from. Its type is not part of the public interface."""
        self._require_unchanged()
        return self._module

    def _require_unchanged(self) -> None:
        if self.origin:
            self.origin.require_unchanged()

    def _runner(self, device: Device = CPU) -> Runner:
        with self._lock:
            if device not in self._runners:
                self._runners[device] = Runner(
                    self.polymorphic, self.origin.shared if self.origin else (), device
                )
        return self._runners[device]

    def _execute(self, inputs: Sequence[Any]) -> Results[Any]:
        dims = self.signature.check(inputs)
        runner = self._runner(device_for(inputs))
        bounds: dict[str, int] = {}
        if self.dynamism != "polymorphic":
            bounds = self._buckets.bounds_for(dims)
            dims = {}
        return self._with_state(inputs, lambda arrays: runner.run(dims, arrays, bounds))

    def _with_state(self, inputs: Sequence[Any], run: Callable[[list[Any]], list[Any]]) -> Results[Any]:
        """Call `run` on the inputs and on this program's part of the state, and keep the new state."""
        ports, state = self.signature.ports, self.shared_state
        with state.lock if ports.state else contextlib.nullcontext():
            own = {name: state.values[name] for name in ports.state}
            results = ports.results(run(Parameters(list(inputs), own, []).flat()))
            if ports.state:
                state.update(results.state)
        return results

    def run_in_place(self, given: Mapping[str, Any], buckets: Mapping[str, int]) -> dict[str, Any]:
        ports = self.signature.ports
        declared = self._module.sizes.dims
        inputs = [given[name] for name in ports.inputs]
        dims = self.signature.check(inputs)
        bounds = {
            name: min(size, declared[name].max or size) for name, size in buckets.items() if name in dims
        }
        exact = {name: size for name, size in dims.items() if name not in bounds}
        reuses = {
            place: ports.outputs.index(name)
            for place, name in enumerate(ports.inputs)
            if name in ports.outputs
        }
        runner = self._runner()
        with self._lock:
            results = self._with_state(inputs, lambda arrays: runner.run(exact, arrays, bounds, reuses))
        return dict(zip(ports.outputs, results.outputs, strict=True))

    def current_state(self) -> Mapping[str, np.ndarray]:
        return self.shared_state.arrays()

    def _replace_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.shared_state.update(arrays)

    def fresh(self) -> Self:
        return self.with_state(self.shared_state.fresh())

    def with_state(self, state: State) -> Self:
        twin = copy.copy(self)
        twin.shared_state = state
        return twin

    def derived(self, edit: Callable[[Module], Module], state: State | None = None) -> "Program":
        """Return the program of an edited module, which remains one of the same model."""
        recipe = self.recipe and dataclasses.replace(self.recipe, edits=[*self.recipe.edits, edit])
        state = state or self.shared_state.for_variant()
        return Program(edit(self.polymorphic), self.dynamism, self.origin, state, recipe)

    @property
    def compilations(self) -> int:
        """The number of times that calls have compiled the program."""
        return sum(runner.compilations for runner in self._runners.values())

    def reset_state(self, seed: int = 0) -> None:
        """Return the state to its values at export, and restart the random ops from `seed`."""
        self.shared_state.reset(seed)

    def with_buckets(
        self, buckets: Mapping[str, Iterable[int]] | None = None, /, **more: Iterable[int]
    ) -> "Program":
        """Return a bounded or padded program that pads each call only to the smallest bucket that fits it.

        Args:
            buckets: a list of sizes for each Dim, by its name. Each is compiled when it is first needed.
            more: the same as keywords, as in `tokens=[32, 128]`.
        """
        if self.dynamism == "polymorphic":
            raise ExportError('buckets need a program exported with dynamism="bounded" or "padded"')
        program = self.with_state(self.shared_state.for_variant())
        program._runners = {}
        program.verification = None
        program._buckets = BucketBounds(self._module.sizes, {**(buckets or {}), **more})
        return program

    def with_outputs(self, *names: str) -> "Program":
        """Return the program with only these outputs, and the work that they need. The others become None.

        Args:
            names: those of `signature.outputs`, or fields of the result, such as "hidden_states".
        """
        pruning.require_outputs([self.signature], names)
        return self.derived(lambda module: pruning.keep_outputs(module, names))

    def refine(self, *args: Any, **kwargs: Any) -> "Program":
        """Return the static program for one size.

        Args:
            args: inputs of that size, or a shape for each input tensor.
            kwargs: inputs by name, or a value for each Dim, as in `batch=1`.
        """
        signature = self.signature
        if not kwargs and len(args) == len(signature.inputs) and all(map(_is_shape_or_tensor, args)):
            dims = signature.solver.solve([getattr(x, "shape", x) for x in args])
        elif args or not kwargs.keys() <= self._module.sizes.dims.keys() - signature.calling.arguments.keys():
            dims = signature.check(signature.flatten(args, kwargs))
        elif missing := signature.solver.sources.keys() - kwargs.keys():
            raise ShapeError(
                f"refine needs the inputs, their shapes, or each Dim by name; {min(missing)} is missing"
            )
        else:
            dims = signature.solver.solve(signature.shapes_at(kwargs))
        return self.derived(lambda module: Coverage().attached_to(refine(module, dims)))

    def text(self) -> str:
        """Return readable MLIR. The weights are the last arguments of `@main`, without their values."""
        return to_text(self._form)

    def bytecode(
        self, *, target: str = DEFAULT_TARGET, inline_composites: bool = False, precision: str = "default"
    ) -> bytes:
        """Return portable StableHLO bytecode, with the weights, names, nesting and ranges.

        Args:
            target: the oldest version of StableHLO that must read it, from "0.9.0".
            inline_composites: write each composite as the plain ops that it stands for. Targets below
                "0.19.0" always do.
            precision: "default", "high" or "highest", for the model's products on a TPU or a GPU.
        """
        self._require_unchanged()
        module = inline.inline_composites(self._form) if inline_composites else self._form
        return to_bytecode(module, target, precision=precision)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a bundle: a folder that `load` reads without the model. It has the state as at export."""
        bundle.save(self.polymorphic, self.dynamism, path)

    def to_jax(self, *, platforms: Sequence[str] | None = None, precision: str = "default") -> Any:
        """Return a `jax.export.Exported`, which takes what docs/format.md#calling-convention lists.

        It has no gradient, its Dims start at 1, and 64-bit types need `jax.enable_x64`.

        Args:
            platforms: JAX's names for those that it runs on. By default, CPUs, GPUs and TPUs.
            precision: as for `bytecode`.
        """
        from hlo_export.runtime.xla.to_jax import PLATFORMS, exported

        self._require_unchanged()
        platforms = [platforms] if isinstance(platforms, str) else platforms
        return exported(self._form, platforms or PLATFORMS, precision)


def _is_shape_or_tensor(value: Any) -> bool:
    is_shape = isinstance(value, tuple | list) and all(isinstance(n, int | np.integer) for n in value)
    return is_shape or isinstance(value, np.ndarray) or dtypes.is_torch_tensor(value)
