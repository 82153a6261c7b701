"""Running a file wholly on LiteRT's GPU accelerator."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hlo_export.errors import ExportError
from hlo_export.runtime.litert.logs import quiet
from lowering.tflite import packages

_FAILURE = re.compile(
    r"(?:Validation|Out of memory|Internal) error: .*|(?<=not supported by GPU delegate:\n).*"
)


@functools.cache
def _environment() -> Any:
    """Opening the device takes time, so all files share it."""
    return packages.extra("ai_edge_litert.environment").Environment.create()


class GpuRunner:
    """Not safe for several threads at once."""

    def __init__(self, contents: bytes, name: str) -> None:
        self._contents, self._name = contents, name  # LiteRT reads the bytes in place
        self._model = self._compiled()
        self._buffers: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}

    def _compiled(self) -> Any:
        litert = packages.extra("ai_edge_litert.compiled_model")
        options = packages.extra("ai_edge_litert.options")
        precise = options.GpuOptions(enforce_f32=True)
        gpu_only = options.Options(options.HardwareAccelerator.GPU, gpu_options=precise)
        advice = 'use accelerator="cpu". If no GPU was found, install its Vulkan or OpenCL driver'
        with self._failing_loudly(advice):
            model = litert.CompiledModel.from_buffer(
                self._contents, environment=_environment(), options=gpu_only
            )
            if not model.is_fully_accelerated():
                raise RuntimeError("some ops would run on the CPU")
        return model

    @contextmanager
    def _failing_loudly(self, advice: str) -> Iterator[None]:
        """Where a shader does not compile, LiteRT only logs that, and returns zeros."""
        try:
            with quiet(passes_on=False) as lines:
                yield
        except RuntimeError as error:
            reason = _logged(lines) or str(error).strip().partition("\n")[0]
        else:
            reason = _logged(lines)
        if reason:
            raise ExportError(f"LiteRT cannot run {self._name} on the GPU: {reason}\n  fix: {advice}")

    def run(self, signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with self._failing_loudly('use smaller sizes, or accelerator="cpu"'):
            last = self._buffers.get(signature)  # they must outlive a resize, as in `InPlaceRunner`
            given, results = self._buffers_for(signature, inputs)
            del last
            for name, array in inputs.items():
                given[name].write(array)
            self._model.run_by_name(signature, given, results)
            return {name: _read(buffer) for name, buffer in results.items()}

    def _buffers_for(
        self, signature: str, inputs: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        model = self._model
        for name, details in model.get_input_tensor_details(signature).items():
            if tuple(details["shape"]) != inputs[name].shape:
                model.resize_input_tensor_by_name(signature, name, inputs[name].shape)
                self._buffers.pop(signature, None)
        if signature not in self._buffers:
            outputs = model.get_output_tensor_details(signature)
            self._buffers[signature] = (
                {name: model.create_input_buffer_by_name(signature, name) for name in inputs},
                {name: model.create_output_buffer_by_name(signature, name) for name in outputs},
            )
        return self._buffers[signature]


def _logged(lines: Sequence[bytes]) -> str:
    found = _FAILURE.search(b"".join(lines).decode(errors="replace"))
    return found[0] if found else ""


def _read(buffer: Any) -> np.ndarray:
    details = buffer.get_tensor_details()
    dtype = np.dtype(details["dtype"])
    return np.array(buffer.read(math.prod(details["shape"]), dtype), dtype)
