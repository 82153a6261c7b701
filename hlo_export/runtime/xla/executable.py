"""One compilation of a module, and padding and cropping around it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hlo_export.errors import InputError
from hlo_export.runtime.xla.devices import Device
from lowering.ir import Graph, Module, Op, splat_value
from lowering.mlir.bytecode import to_native
from lowering.passes.padding import dynamic_positions, pad_to_bounds
from lowering.passes.refine import refine
from shape_inference import Shape


def _failure(check: Op) -> InputError:
    lines = [f"{check.location.op or 'the model'}: {check.attributes['message']}"]
    return InputError("\n  ".join(lines + check.location.excerpt()))


class Executable:
    """For these values of some Dims, and these bounds of others.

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
        module = refine(module, dims)
        for op in module.main.ops:  # with sizes that fail a check, the ops after it may be ill formed
            if op.name == "check" and splat_value(op.operands[0]) == 0:
                raise _failure(op)
        self._device, self._ports, self._kept = device, module.ports, set(reuses.values())
        self._input_bounds: dict[int, Shape] = {}
        self._cropped: list[int] = []
        if module.sizes.dims:
            # XLA drops bounded types as it compiles, and they would only keep the layout pass out.
            padded = pad_to_bounds(module, False, bounds)
            inputs = dynamic_positions(module.main.parameters)
            self._input_bounds = {i: padded.main.parameters[i].shape for i in inputs}
            self._cropped, module = dynamic_positions(module.main.results), padded
        main = module.main
        self._checks = [op for op in main.ops if op.name == "check"]
        flags = [check.operands[0] for check in self._checks]
        module = Module.bare(Graph(main.parameters, main.ops, [*main.results, *flags]), module.sizes)
        self._loaded = device.compile(to_native(device.optimised(module), device.precision, reuses=reuses))

    def __call__(self, inputs: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
        """`inputs` are arrays, tensors or buffers, and `weights` are buffers."""
        device, bounds = self._device, self._input_bounds
        if self._loaded.client is not device.client:
            self._loaded = device.reloaded(self._loaded)
        shapes = [np.array(inputs[i].shape, np.int32) for i in bounds]
        padded = [device.resized(x, bounds[i]) if i in bounds else x for i, x in enumerate(inputs)]
        buffers = self._loaded.execute([*device.put(padded), *weights, *device.put(shapes)])
        results = self._ports.results(
            x if place in self._kept else device.fetch(x) for place, x in enumerate(buffers)
        )
        outputs, true_shapes, flags = results.outputs, results.extra, results.extra[len(self._cropped) :]
        for check, ok in zip(self._checks, flags, strict=True):
            if not ok:
                raise _failure(check)
        for position, shape in zip(self._cropped, true_shapes, strict=False):
            outputs[position] = device.resized(outputs[position], shape.tolist())
        return outputs
