"""Running a piece on a torch_xla device, as one node of its lazy graph. Only this needs torch_xla."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch_xla import backends
from torch_xla.core import xla_builder

from hlo_export.compile.internals import call_xla_computation
from hlo_export.runtime.xla import jaxlib
from lowering.ir import Module
from lowering.mlir.bytecode import to_native
from lowering.passes.inline import inline_composites
from lowering.passes.refine import refine


class DeviceRunner:
    def __init__(self, module: Module, device: torch.device) -> None:
        self._module, self._device = inline_composites(module), device
        if not (main := self._module.main).parameters and main.results:
            # A computation finds its device from its operands, so it needs one.
            main.parameters.append(main.results[0].builder.value(torch.float32, ()))
            self._module = Module.bare(self._module.main, self._module.sizes)
        self._computation = functools.lru_cache(32)(self._build)

    def _build(self, dims: tuple[tuple[str, int], ...], precision: str) -> Any:
        proto = jaxlib.to_hlo_proto(to_native(refine(self._module, dict(dims)), precision))
        return xla_builder.computation_from_module_proto("stablehlo", proto)

    def run(self, dims: Mapping[str, int], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if not self._module.main.results:
            return []
        operands = [x.to(self._device) for x in inputs or [torch.zeros((), dtype=torch.float32)]]
        computation = self._computation(tuple(dims.items()), backends.get_mat_mul_precision())
        return call_xla_computation(computation, operands)
