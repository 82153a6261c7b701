"""A converted model: callable like the original, and savable as one file."""

from __future__ import annotations

import copy
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from hlo_export.artifacts.artifact import Artifact
from hlo_export.artifacts.tflite import checks, device, mapped, report, unpadding
from hlo_export.artifacts.tflite.description import (
    Description,
    PaddedAxes,
    PortGrids,
    accessor_names,
    tensor_names,
)
from hlo_export.artifacts.tflite.headroom import Headroom
from hlo_export.artifacts.tflite.report import Quantization, Report
from hlo_export.artifacts.tflite.stored import StoredFile
from hlo_export.errors import ExportError, InputError, ShapeError
from hlo_export.interface.signature import Signature, TensorSpec
from hlo_export.runtime.litert.gpu import GpuRunner
from hlo_export.runtime.litert.in_place import InPlaceRunner
from hlo_export.runtime.litert.runner import Runner
from lowering.ir import Parameters, Results, dtypes
from lowering.tflite import packages
from lowering.tflite.file import container, packing
from lowering.tflite.ir.grids import Grid
from shape_inference import evaluate

_NO_GRIDS = PortGrids((), ())


class TFLiteModel(Artifact):
    """One `.tflite` file on LiteRT, from `to_tflite` or `TFLiteModel.load`. Call it as you would the model.

    It has `run`, `signature`, `state`, `current_state`, `load_state` and `fresh`, as a `Program` does. It
    checks its inputs, pads and crops where the file needs that, and keeps the state. Threads take turns.
    Neither `load` nor `run` imports torch or JAX.
    """

    def __init__(
        self,
        file: StoredFile,
        threads: int = 1,
        quantization: Quantization | None = None,
        origins: Mapping[str, Any] = {},
        accelerator: str = "cpu",
    ) -> None:
        self.file, self.description = file, Description.read(file.contents(), file.name)
        self.picked: str | None = None  # the signature that `model[name]` chose
        mode = self.description.quantization
        self.quantization = quantization or (Quantization(mode) if mode else None)
        self.accelerator, self._threads = (
            device.checked_accelerator(accelerator, self.description.target),
            threads,
        )
        self._runner: Runner | GpuRunner = (
            GpuRunner(file.contents()[:], file.name) if self.accelerator == "gpu" else file.runner(threads)
        )
        self._host_checks = checks.HostChecks(self.description.checks) if self.description.checks else None
        self._lock = threading.Lock()
        self._compiled: list[InPlaceRunner] = []  # one from the first step on, which all signatures share
        self._state = self.description.initial_states()
        stored = {name: self.description.ports_of(name) for name in self.description.signatures}
        self._ports = {name: signature.ports for name, signature in stored.items()}
        self._names = {
            name: tensor_names(signature, self._padded_axes(name), self._takes_sizes(name))
            for name, signature in stored.items()
        }
        self._origins, self._headroom = origins, Headroom(self.stored_signature)
        grids = self.description.grids
        self._outward = {
            name: grids[name].outward(signature) if name in grids else signature
            for name, signature in self.description.signatures.items()
        }

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, threads: int = 1, accelerator: str = "cpu") -> TFLiteModel:
        """Read a file that `save` wrote.

        The model does not change when that file does. On Linux, a file of 4 MiB or more is mapped from a copy
        in the cache, `~/.cache/hlo-export`. `HLO_EXPORT_CACHE` names another folder, or is `off`.

        Args:
            path: that of the file.
            threads: how many the CPU's kernels may use.
            accelerator: "cpu", or "gpu" for a file with that target.

        Raises:
            FormatError: the file is truncated, altered or from a newer release.
            ExportError: the GPU was asked for, but cannot run every op.
        """
        packages.schema()
        return cls(mapped.load(path), threads, accelerator=accelerator)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file, with its initial state. An earlier file stays whole if that fails."""
        self.file.save(path)

    @functools.cached_property
    def files(self) -> Mapping[str, bytes]:
        """What is packed behind the model, such as its labels and its tokenizer, by name."""
        return container.packed_files(self.file.contents(), self.file.name)

    @property
    def signatures(self) -> dict[str, Signature]:
        """The `signature` of each of the file's entry points, by name."""
        return dict(self._outward)

    @property
    def signature(self) -> Signature:
        return self._outward[self._selected]

    @property
    def stored_signature(self) -> Signature:
        """With the dtypes of the file itself, where `integer_io` changed them."""
        return self.description.signatures[self._selected]

    @property
    def _selected(self) -> str:
        return self.picked or next(iter(self._names))

    @property
    def origin(self) -> Any:
        """The `Program` that this signature was converted from in this process, or None."""
        return self._origins.get(self._selected)

    @property
    def input_names(self) -> list[str]:
        """The names of the inputs in the file, in the order that `run` takes them."""
        return self._ports[self._selected].parameters(self._names[self._selected][0]).inputs

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs in the file, in the order that `run` returns them."""
        return self._ports[self._selected].results(self._names[self._selected][1]).outputs

    def __getitem__(self, name: str) -> TFLiteModel:
        """Return the model that calls this signature. Without one, a call goes to the first."""
        if name not in self._names:
            raise ExportError(
                f"there is no signature {name!r}; the file has {', '.join(map(repr, self._names))}"
            )
        selected = copy.copy(self)
        selected.picked = name
        return selected

    def current_state(self) -> Mapping[str, np.ndarray]:
        with self._lock:
            state = {name: array for key in self._in_view for name, array in self._state[key].items()}
            if self.description.accessors:
                found = self._runner.run(self.description.accessors[0], {})
                state = dict(zip(state, map(found.__getitem__, accessor_names(state)), strict=True))
        grids = self.description.state_grids(self._in_view)
        return {name: _as_floats(array, grids.get(name)) for name, array in state.items()}

    def _replace_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        grids = self.description.state_grids(self._in_view)
        levels = {name: _as_levels(name, array, grids.get(name)) for name, array in arrays.items()}
        with self._lock:
            if self.description.accessors:
                self._write_variables(levels)
                return
            for state in map(self._state.__getitem__, self._in_view):
                state.update({name: levels[name] for name in state})

    @property
    def _in_view(self) -> list[str]:
        """The signatures that `state` is about: all, unless one dict would mix up separate states."""
        names = [name for state in self._state.values() for name in state]
        is_whole = self.description.shares_state or (not self.picked and len(set(names)) == len(names))
        return list(self._state) if is_whole else [self._selected]

    def _write_variables(self, arrays: Mapping[str, np.ndarray]) -> None:
        feed = dict(zip(accessor_names(arrays), arrays.values(), strict=True))
        self._runner.run(self.description.accessors[1], feed)

    @property
    def _grids(self) -> PortGrids:
        return self.description.grids.get(self._selected, _NO_GRIDS)

    def reset_state(self) -> None:
        """Return the state and the random seeds of every signature to their values at export."""
        with self._lock:
            self._state.update(self.description.initial_states())
            if self.description.accessors:
                self._write_variables(self._state[self._selected])
            else:
                self._restart_variables()

    def fresh(self) -> Self:
        twin = copy.copy(self)
        twin._state = self.description.initial_states()
        twin._restart_variables()
        return twin

    def _restart_variables(self) -> None:
        if self.description.has_variables:  # only a new interpreter fills them again
            self._runner = self.file.runner(self._threads)

    def use_interpreter(self, build: Callable[[], Any]) -> None:
        """Run on the `Interpreter` that `build()` makes of this file."""
        self._runner = Runner(build, self.file.name)

    def report(self) -> Report:
        """Return the file's size, its ops, those that XNNPACK does not take, and what quantisation cost.

        Print the report, or call its `to_json()`.
        """
        with self._lock:
            runner = self._runner
            delegation = report.delegation(runner.nodes()) if isinstance(runner, Runner) else (1, {}, {})
        ops = report.count_ops(self.file.packed())
        limits = [str(limit) for each in self.signatures.values() for limit in each.limits]
        late_shape = self.description.late_shape
        buckets = [bucket.signature for each in self.description.buckets.values() for bucket in each.buckets]
        place = self.description.target, self.accelerator, buckets
        suits_cache = packing.suits_weight_cache(self.file.packed())
        return Report(
            self.file.size, ops, *delegation, late_shape, self.quantization, limits, *place, suits_cache
        )

    def __repr__(self) -> str:
        return f"TFLiteModel({'; limit: '.join(map(str, [self.signature, *self.signature.limits]))})"

    def feed(self, inputs: Sequence[Any]) -> dict[str, np.ndarray]:
        """What the bare runtime takes for a call: the checked inputs and the state, by name."""
        if self.description.narrowed:
            inputs = list(map(_narrowed, self.signature.inputs, inputs))
        inputs = list(map(_as_levels, self.signature.ports.inputs, inputs, _each(self._grids.inputs)))
        self.stored_signature.check(inputs)
        state = {name: self._state[self._selected][name] for name in self._ports[self._selected].state}
        arrays = Parameters(list(map(dtypes.to_numpy, inputs)), state, []).flat()
        return dict(zip(self._names[self._selected][0], arrays, strict=False))

    def _execute(self, inputs: Sequence[Any]) -> Results[np.ndarray]:
        ports = self._ports[self._selected]
        with self._lock:
            feed = self.feed(inputs)
            if self._host_checks:
                self._host_checks.run(self._selected, list(feed.values()))
            if self.description.target in device.ON_GPU or self._selected in self.description.buckets:
                found = self._on_device(feed)
            else:
                self._reserve(list(feed.values())[: len(inputs)])
                call = functools.partial(checks.run, self._runner, self.file, self._selected)
                found = unpadding.run(call, self.stored_signature, feed)
            flat = [found[name] for name in self._names[self._selected][1]]
            self._state[self._selected].update(ports.results(flat).state)
        results = ports.results(map(_as_floats, flat, _each(self._grids.outputs)))
        padded = self._padded_axes(self._selected)
        for (place, axes), counts in zip(padded.items(), results.extra, strict=True):
            results.outputs[place] = _cropped(results.outputs[place], dict(zip(axes, counts, strict=True)))
        for place, update in results.mutated.items():
            results.mutated[place] = _cropped(update, dict(enumerate(inputs[place].shape)))
        return results

    def _reserve(self, inputs: Sequence[np.ndarray]) -> None:
        is_first = self._selected == next(iter(self._names))
        if (
            is_first
            and isinstance(self._runner, Runner)
            and (shapes := self._headroom.shapes_to_reserve(inputs))
        ):
            self._runner.reserve(shapes)

    def run_in_place(self, given: Mapping[str, Any], buckets: Mapping[str, int]) -> dict[str, Any]:
        signature, about = self.signature, self.description
        inputs = {name: given[name] for name in signature.ports.inputs}
        is_plain = about.target == "cpu" and not (about.late_shape or about.grids or about.padded_axes)
        if not is_plain or any(each.state for each in about.signatures.values()):
            return dict(zip(signature.ports.outputs, self.run(*inputs.values()), strict=True))
        dims = signature.check(list(inputs.values()))
        types = {
            spec.name: (tuple(evaluate(n, dims) for n in spec.shape), spec.element)
            for spec in signature.outputs
        }
        with self._lock:
            if not self._compiled:
                self._compiled.append(self.file.in_place_runner(self._threads))
            return self._compiled[0].run(self._selected, inputs, types)

    def _on_device(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A call to a file for the GPU, whichever accelerator runs it, or to one with buckets."""
        name = self._selected
        found = self._runner.run(*device.bare_call(self.description, name, feed))
        names = self._names[name][1]
        results = device.results(self.description, name, feed, [found[each] for each in names])
        return dict(zip(names, results, strict=True))

    def _takes_sizes(self, signature: str) -> bool:
        return signature in self.description.buckets and bool(self.description.buckets[signature].axes)

    def _padded_axes(self, signature: str) -> PaddedAxes:
        return self.description.padded_axes.get(signature, {})


def _each(grids: Sequence[Grid | None]) -> Iterator[Grid | None]:
    return itertools.chain(grids, itertools.repeat(None))


def _as_floats(x: np.ndarray, grid: Grid | None) -> np.ndarray:
    return grid.dequantize(x) if grid else x


def _as_levels(name: str, tensor: Any, grid: Grid | None) -> Any:
    """A port of levels takes floats, and its own dtype as it is."""
    if grid is None or (dtype := dtypes.name_of(tensor.dtype)) == grid.dtype.name:
        return tensor
    if dtype != "float32":
        raise ShapeError(f"{name}: has dtype {dtype}, but must be float32, or {grid.dtype} levels")
    if np.isnan(array := dtypes.to_numpy(tensor)).any():
        raise InputError(f"{name}: has NaN, which the file's {grid.dtype} cannot hold")
    return grid.quantize(array)


def _cropped(x: np.ndarray, counts: Mapping[int, int]) -> np.ndarray:
    return x[tuple(slice(counts.get(axis)) for axis in range(x.ndim))].copy()


def _narrowed(spec: TensorSpec, tensor: Any) -> Any:
    """A narrowed file also takes the 64-bit tensors that the PyTorch model does."""
    if not dtypes.is_supported(tensor.dtype):
        return tensor
    if (dtypes.element_of(tensor.dtype), spec.element) not in dtypes.NARROW.items():
        return tensor
    if (narrow := dtypes.narrowed(dtypes.to_numpy(tensor))) is None:
        raise InputError(f"{spec.name}: has values that do not fit into the int32 of this narrowed file")
    return narrow
