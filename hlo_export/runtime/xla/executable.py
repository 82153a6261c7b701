"""One compilation of a module, and padding and cropping around it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hlo_export.errors import InputError
from hlo_export.runtime.xla.devices import Device
from lowering.ir import Graph, Module, Op, splat_value
from lowering.ir.stages import run_pass, run_passes, stage
from lowering.mlir.bytecode import to_native
from lowering.passes.padding import dynamic_positions, pad_to_bounds
from lowering.passes.refine import refine
from shape_inference import Shape


def _failure(check: Op) -> InputError:
    lines = [f"{check.location.op or 'the model'}: {check.attributes['message']}"]
    return InputError("\n  ".join(lines + check.location.excerpt()))


class Executable:
    """A module, compiled for these values of some Dims and these bounds of the others.

    `reuses` gives, for some inputs, the output that takes over their memory and stays a buffer.
    """

    def __init__(
        self,
        module: Module,
        dims: Mapping[str, int],
        bounds: Mapping[str, int],
        reuses: Mapping[int, int],
        device: Device,
    ) -> None:
        target = device.passes
        module = run_pass(target.name, refine, module, dims)
        for op in module.main.ops:  # with sizes that fail a check, the ops after it may be ill formed
            if op.name == "check" and splat_value(op.operands[0]) == 0:
                raise _failure(op)
        self._device = device
        self._ports = module.ports
        self._kept = set(reuses.values())
        self._input_bounds: dict[int, Shape] = {}
        self._cropped: list[int] = []
        if module.sizes.dims:
            # XLA drops bounded types as it compiles, and they would only keep the layout pass out.
            padded = run_pass(target.name, pad_to_bounds, module, bounded_types=False, bounds=bounds)
            inputs = dynamic_positions(module.main.parameters)
            self._input_bounds = {i: padded.main.parameters[i].shape for i in inputs}
            self._cropped = dynamic_positions(module.main.results)
            module = padded
        main = module.main
        self._checks = [op for op in main.ops if op.name == "check"]
        flags = [check.operands[0] for check in self._checks]
        module = Module.bare(Graph(main.parameters, main.ops, [*main.results, *flags]), module.sizes)
        module = run_passes(target.name, target.static_passes, module)
        with stage(f"{target.name}.compile"):
            self._loaded = device.compile(to_native(module, device.precision, reuses=reuses))

    def __call__(self, inputs: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
        """`inputs` are arrays, tensors or buffers, and `weights` are buffers."""
        device = self._device
        bounds = self._input_bounds
        if self._loaded.client is not device.client:
            self._loaded = device.reloaded(self._loaded)
        shapes = [np.array(inputs[i].shape, np.int32) for i in bounds]
        padded = [device.resized(x, bounds[i]) if i in bounds else x for i, x in enumerate(inputs)]
        buffers = self._loaded.execute([*device.put(padded), *weights, *device.put(shapes)])
        results = self._ports.results(
            x if place in self._kept else device.fetch(x) for place, x in enumerate(buffers)
        )
        outputs = results.outputs
        true_shapes = results.extra[: len(self._cropped)]
        flags = results.extra[len(self._cropped) :]
        for check, ok in zip(self._checks, flags, strict=True):
            if not ok:
                raise _failure(check)
        for position, shape in zip(self._cropped, true_shapes, strict=True):
            outputs[position] = device.resized(outputs[position], shape.tolist())
        return outputs
