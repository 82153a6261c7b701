"""Compiling a module for each size, or for bounds, and running it."""

import functools
import logging
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from hlo_export.errors import InputError
from hlo_export.runtime.xla import jaxlib
from hlo_export.runtime.xla.devices import CPU, Device
from hlo_export.runtime.xla.executable import Executable
from lowering.ir import Graph, Module
from lowering.ir.stages import record, run_passes, stage
from lowering.mlir.bytecode import to_native
from lowering.passes.custom_calls import refuse_custom_calls
from lowering.passes.hoist import hoist_weights
from lowering.passes.staging import unbounded_stages

_CACHED_EXECUTABLES = 32


def _prepared(prologue: Module, device: Device) -> list[Any]:
    """Return the results of the work that depends on weights alone."""
    main = prologue.main
    constants = [op for op in main.ops if op.name == "constant" and op.attributes["value"].size > 1]
    buffers = device.put([op.attributes["value"] for op in constants])
    values = dict(zip((op.results[0] for op in constants), buffers, strict=True))
    if computed := [x for x in main.results if x not in values]:
        graph = Graph(list(values), [op for op in main.ops if op.results[0] not in values], computed)
        code = to_native(Module.bare(graph, prologue.sizes), device.precision, exact_results=True)
        values.update(zip(computed, device.compile(code).execute(buffers), strict=True))
    return [values[x] for x in main.results]


class Runner:
    """Runs a module on one device, and keeps its executables. Several threads may call it."""

    def __init__(
        self,
        module: Module,
        borrowed: Collection[str] = (),
        device: Device = CPU,
    ) -> None:
        """The weights named in `borrowed` may change afterwards, so those that runs need are copied."""
        refuse_custom_calls(module)
        target = device.passes
        module = run_passes(target.name, target.symbolic_passes, module)
        with stage(f"{target.name}.hoist_weights", level=logging.DEBUG):
            prologue, self._module = hoist_weights(module, for_cpu=target.transposes_kernels)
        record(f"{target.name}.hoist_weights.prologue", prologue)
        record(f"{target.name}.hoist_weights", self._module)
        handed = [x.op for x in prologue.main.results if x.op]
        for op in (*handed, *self._module.main.walk()):
            if op.name == "constant" and op.attributes["name"] in borrowed:
                op.attributes = {**op.attributes, "value": jaxlib.aligned_copy(op.attributes["value"])}
        self._device = device
        self._client = device.client
        with stage(f"{target.name}.prepare_weights"):
            self._weights = _prepared(prologue, device)
        self._stages = unbounded_stages(self._module)
        self._lock = threading.Lock()
        self._executable = functools.lru_cache(_CACHED_EXECUTABLES)(
            lambda part, dims, bounds, reuses: Executable(
                part, dict(dims), dict(bounds), dict(reuses), device
            )
        )

    @property
    def compilations(self) -> int:
        return self._executable.cache_info().misses

    def run(
        self,
        dims: Mapping[str, int],
        inputs: Sequence[Any],
        bounds: Mapping[str, int] = {},
        reuses: Mapping[int, int] = {},
    ) -> list[Any]:
        """Each Dim has a value in `dims`, or else one in `bounds` up to which it is padded."""
        for dim, prefix in self._stages:
            value = int(self._run(prefix, dims, inputs, bounds, {})[0])
            if not dim.span[0] <= value <= dim.span[1]:
                raise InputError(f"a size that the model computes from values is {value}, but needs {dim}")
            dims = {**dims, dim.name: value}
        return self._run(self._module, dims, inputs, bounds, reuses)

    def _run(
        self,
        part: Module,
        dims: Mapping[str, int],
        inputs: Sequence[Any],
        bounds: Mapping[str, int],
        reuses: Mapping[int, int],
    ) -> list[Any]:
        with self._lock:
            if self._client is not (client := self._device.client):  # as in a forked child
                self._client = client
                self._weights = self._device.put(list(map(np.asarray, self._weights)))
            executable = self._executable(part, *(tuple(each.items()) for each in (dims, bounds, reuses)))
        return executable(inputs, self._weights)
