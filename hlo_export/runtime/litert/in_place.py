"""Running a file through `CompiledModel`, with one buffer as both an input and an output."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hlo_export.errors import InputError
from hlo_export.runtime.litert.logs import quiet
from lowering.tflite import packages


@dataclasses.dataclass(frozen=True)
class Resident:
    """A tensor that stays in LiteRT's memory between calls."""

    buffer: Any
    shape: tuple[int, ...]
    dtype: np.dtype

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        data = self.buffer.read(math.prod(self.shape) * self.dtype.itemsize, np.int8)
        return np.asarray(data.view(self.dtype).reshape(self.shape), dtype)


def _release(attributes: dict[str, Any]) -> None:
    with quiet():  # LiteRT logs the end of each accelerator
        attributes.clear()


class InPlaceRunner:
    """Not safe for several threads at once."""

    def __init__(
        self,
        source: bytes | str,
        threads: int,
        packed_weights: str = "",
        before_use: Callable[[], None] = lambda: None,
    ) -> None:
        """`source` is the file or its path, and `packed_weights` the path of XNNPACK's weight cache."""
        litert, options = (packages.extra(f"ai_edge_litert.{name}") for name in ("compiled_model", "options"))
        self._source = source  # LiteRT reads the bytes in place
        self._before_use = before_use
        with quiet(passes_on=False):
            cpu = options.CpuOptions(num_threads=threads, xnnpack_weight_cache_path=packed_weights)
            load = (
                litert.CompiledModel.from_file
                if isinstance(source, str)
                else litert.CompiledModel.from_buffer
            )
            self._model = load(source, options=options.Options(cpu_options=cpu))
            self._signatures = self._model.get_signature_list()
            key, ports = next(iter(self._signatures.items()))
            self._model.create_input_buffer_by_name(key, ports["inputs"][0]).write(
                np.zeros(1, np.int8)
            )  # logs once
        self._shapes: dict[tuple[str, str], tuple[int, ...]] = {}
        # XNNPACK remembers each signature's last buffers. If its workspace grows into the place of a freed
        # one, it takes a copy between the two for needless, and skips that copy until the next resize.
        self._last_buffers: dict[str, list[Any]] = {}
        weakref.finalize(self, _release, vars(self))

    def run(
        self,
        signature: str,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, tuple[tuple[int, ...], np.dtype]],
    ) -> dict[str, Resident]:
        """`inputs` are arrays or earlier results. An output that is named as an input overwrites it."""
        self._before_use()
        model, given = self._model, {}
        for place, name in enumerate(self._signatures[signature]["inputs"]):
            if self._shapes.get((signature, name)) != (shape := inputs[name].shape):
                model.resize_input_tensor(place, shape, model.get_signature_index(signature), strict=False)
                self._shapes[signature, name] = shape
        for name, x in inputs.items():
            given[name] = (
                x.buffer if isinstance(x, Resident) else model.create_input_buffer_by_name(signature, name)
            )
            if not isinstance(x, Resident):
                given[name].write(np.ravel(x).view(np.int8))
        made = {
            name: given[name] if name in given else model.create_output_buffer_by_name(signature, name)
            for name in outputs
        }
        try:
            model.run_by_name(signature, given, made)
        except RuntimeError as error:
            raise InputError(f"{signature} failed; a token id may be out of range") from error
        self._last_buffers[signature] = [*given.values(), *made.values()]
        return {name: Resident(made[name], *outputs[name]) for name in outputs}
