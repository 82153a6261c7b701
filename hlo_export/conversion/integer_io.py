"""Making a module take and return integer levels in place of floats."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from hlo_export.artifacts.tflite.description import PortGrids
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.errors import ExportError
from lowering.ir import FLOAT32, Builder, Module, Parameters, Results, Tensor, splat_value
from lowering.library.quantization import DEQUANTIZE, QUANTIZE, dequantize, quantize
from lowering.passes.rewriter import Rewriter
from lowering.tflite.ir.grids import UINT8, Grid

# A dtype for all the float inputs and outputs; or by name, a dtype or `(dtype, scale, zero_point)`.
IntegerIO: TypeAlias = Any
_Wish: TypeAlias = np.dtype | Grid | None

_DTYPES = ("uint8", "int8", "int16")


def _wish(given: Any) -> np.dtype | Grid:
    dtype, *numbers = given if isinstance(given, tuple | list) and given else [given]
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    if name in _DTYPES and not numbers:
        return np.dtype(name)
    if name in _DTYPES and len(numbers) == 2 and all(isinstance(n, int | float | np.number) for n in numbers):
        grid = Grid(np.dtype(name), float(np.float32(numbers[0])), numbers[1])
        if grid.is_valid:
            return dataclasses.replace(grid, zero=int(grid.zero))
    raise ExportError(
        f"integer_io takes {', '.join(_DTYPES)}, or one of them with a positive scale and a zero point in "
        f'its range, as in ("uint8", 1 / 255, 0), but has {given!r}'
    )


def port_grids(
    module: Module, given: IntegerIO, default: np.dtype | None, model: TFLiteModel, calls: Sequence[Any]
) -> PortGrids:
    """`default` is for the float ports that `given` leaves out, state included. `model` is the float file."""
    ports, main = module.ports, module.main

    def wish(name: str, x: Tensor) -> _Wish:
        own = given.get(name) if isinstance(given, Mapping) else given
        if isinstance(given, Mapping) and own is not None and x.element != FLOAT32:
            raise ExportError(f"integer_io is for float32 tensors, but {name!r} is {x.element}")
        return None if x.element != FLOAT32 else default if own is None else _wish(own)

    inputs = list(map(wish, ports.inputs, module.parameters.inputs))
    outputs = list(map(wish, ports.outputs, module.results.outputs))
    state = {name: default if x.element == FLOAT32 else None for name, x in module.parameters.state.items()}
    seen_in, seen_out, seen_state = _observed(model, calls)
    users = main.users()

    def chosen(name: str, wanted: _Wish, neighbours: Sequence[Any], seen: list[np.ndarray]) -> Grid | None:
        if wanted is None or isinstance(wanted, Grid):
            return wanted
        if grid := _trained(neighbours, wanted) or _fitting(seen, wanted):
            return grid
        raise ExportError(
            f"there is no scale for {name!r} as {wanted}\n"
            f'  fix: pass samples=, or integer_io={{"{name}": ("{wanted}", scale, zero_point)}}'
        )

    taken = [
        chosen(name, wanted, users[x], seen)
        for name, wanted, x, seen in zip(ports.inputs, inputs, module.parameters.inputs, seen_in, strict=True)
    ]
    returned = [
        chosen(name, wanted, [x.op], seen)
        for name, wanted, x, seen in zip(
            ports.outputs, outputs, module.results.outputs, seen_out, strict=True
        )
    ]
    carried = {name: chosen(name, wanted, [], seen_state[name]) for name, wanted in state.items()}
    mutated = {place: taken[place] for place in ports.mutated}
    return PortGrids(Parameters(taken, carried, []).flat(), Results(returned, carried, mutated, []).flat())


def _observed(model: TFLiteModel, calls: Sequence[Any]) -> tuple[list[Any], list[Any], dict[str, Any]]:
    """The arrays that each input, each output and each tensor of the state held."""
    signature = model.signature
    inputs, outputs = ([list[np.ndarray]() for _ in specs] for specs in (signature.inputs, signature.outputs))
    state = {name: [x] if calls else [] for name, x in model.current_state().items()}
    for arrays in calls:
        written = [x.copy() for x in arrays]
        for seen, x in zip(outputs, model.run(*written), strict=True):
            seen.append(np.array([x.min(initial=0), x.max(initial=0)]) if x.dtype == FLOAT32 else x[:0])
        for place, seen in enumerate(inputs):
            seen += [arrays[place], written[place]] if place in signature.ports.mutated else [arrays[place]]
        for name, x in model.current_state().items():
            state[name].append(x)
    model.reset_state()
    return inputs, outputs, state


def _trained(neighbours: Sequence[Any], dtype: np.dtype) -> Grid | None:
    """The grid to which the model itself rounds a port."""
    if len(neighbours) != 1 or (op := neighbours[0]) is None:
        return None
    if op.kind not in (QUANTIZE, DEQUANTIZE):
        return None
    levels, (scale, zero) = (
        (op.results if op.kind == QUANTIZE else op.operands)[0],
        map(splat_value, op.operands[1:]),
    )
    if scale is None or zero is None:
        return None
    grid = Grid(levels.element, float(scale), int(zero)).signed
    grid = Grid(UINT8, grid.scale, grid.zero + 128) if dtype == UINT8 else grid
    return grid if grid.dtype == dtype and grid.is_valid else None


def _fitting(seen: Sequence[np.ndarray], dtype: np.dtype) -> Grid | None:
    """Pixels from 0 to 255, or from 0 to 1, keep their bytes, even if no sample has a white one."""
    low, high = (float(f([f(x, initial=0) for x in seen], initial=0)) for f in (np.min, np.max))
    if not seen or not np.isfinite([low, high]).all():
        return None
    for scale in (1, float(np.float32(1 / 255))) if dtype.itemsize == 1 else ():
        grid = Grid(dtype, scale, np.iinfo(dtype).min)
        is_image = all(
            x.ndim > 2 and np.allclose(grid.dequantize(grid.quantize(x)), x, 0, scale / 100) for x in seen
        )
        if is_image and high > 64 * scale:
            return grid
    return Grid.covering(low, high, dtype)


def with_levels(module: Module, grids: PortGrids) -> Module:
    b = Builder(module.sizes)

    def numbers(grid: Grid) -> list[Tensor]:
        return [b.constant(number, FLOAT32) for number in (grid.scale, grid.zero)]

    def taken(x: Tensor, grid: Grid | None) -> Tensor:
        port = b.parameter(grid.dtype if grid else x.element, x.shape)
        return dequantize(b, port, *numbers(grid)) if grid else port

    def returned(x: Tensor, grid: Grid | None) -> Tensor:
        if grid is None:
            return x
        b.location, (scale, zero), levels = (
            x.op.location if x.op else b.location,
            numbers(grid),
            np.iinfo(grid.dtype),
        )
        return quantize(b, x, scale, zero, levels.min, levels.max, grid.dtype)

    inner = Rewriter(b).inline(module.main, list(map(taken, module.main.parameters, grids.inputs)))
    carried = module.ports.parameters(grids.inputs).state
    state = {name: grid.quantize(x) if (grid := carried[name]) else x for name, x in module.state.items()}
    return dataclasses.replace(module, main=b.finish(list(map(returned, inner, grids.outputs))), state=state)
