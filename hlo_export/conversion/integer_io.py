"""Making a module take and return integers in place of floats."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from hlo_export.artifacts.tflite.description import PortGrids
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.conversion.options import IntegerIO
from hlo_export.errors import ExportError
from lowering.ir import FLOAT32, Builder, Module, Op, Parameters, Results, Tensor, splat_value
from lowering.library.quantization import DEQUANTIZE, QUANTIZE, dequantize, quantize
from lowering.passes.rewriter import Rewriter
from lowering.tflite.ir.grids import UINT8, Grid

# What is asked of one port: a dtype whose scale is still to be found, a whole grid, or nothing.
_Request: TypeAlias = np.dtype | Grid | None

_DTYPES = ("uint8", "int8", "int16")
_PIXEL_SCALES = (1, float(np.float32(1 / 255)))


def _parsed(given: Any) -> np.dtype | Grid:
    """Return what the user's `dtype` or `(dtype, scale, zero_point)` asks for."""
    dtype, *numbers = given if isinstance(given, tuple | list) and given else [given]
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    if name in _DTYPES and not numbers:
        return np.dtype(name)
    if name in _DTYPES and len(numbers) == 2 and all(isinstance(n, int | float | np.number) for n in numbers):
        scale, zero = numbers
        grid = Grid(np.dtype(name), float(np.float32(scale)), zero)
        if grid.is_valid:
            return dataclasses.replace(grid, zero=int(zero))
    raise ExportError(
        f"integer_io takes {', '.join(_DTYPES)}, or one of them with a positive scale and a zero point in "
        f'its range, as in ("uint8", 1 / 255, 0), but has {given!r}'
    )


def _request_for(name: str, x: Tensor, given: IntegerIO, default: np.dtype | None) -> _Request:
    is_by_name = isinstance(given, Mapping)
    own = given.get(name) if is_by_name else given
    if x.element != FLOAT32:
        if is_by_name and own is not None:
            raise ExportError(f"integer_io is for float32 tensors, but {name!r} is {x.element}")
        return None
    return default if own is None else _parsed(own)


def port_grids(
    module: Module,
    given: IntegerIO,
    default: np.dtype | None,
    model: TFLiteModel,
    calls: Sequence[Any],
    seen_state: Mapping[str, Sequence[np.ndarray]],
) -> PortGrids:
    """Return the grid of each port that becomes an integer.

    `default` is for the float ports that `given` leaves out, state included. `model` is the float file,
    which runs `calls` to show the ranges.
    """
    ports = module.ports
    inputs = dict(zip(ports.inputs, module.parameters.inputs, strict=True))
    outputs = dict(zip(ports.outputs, module.results.outputs, strict=True))
    input_requests = {name: _request_for(name, x, given, default) for name, x in inputs.items()}
    output_requests = {name: _request_for(name, x, given, default) for name, x in outputs.items()}
    seen_inputs, seen_outputs = _observed(model, calls)
    users = module.main.users()

    input_grids = []
    for (name, x), seen in zip(inputs.items(), seen_inputs, strict=True):
        input_grids.append(_grid_for(name, input_requests[name], users[x], seen))
    output_grids = []
    for (name, x), seen in zip(outputs.items(), seen_outputs, strict=True):
        output_grids.append(_grid_for(name, output_requests[name], [x.op], seen))
    state_grids = {}
    for name, x in module.parameters.state.items():
        request = default if x.element == FLOAT32 else None
        state_grids[name] = _grid_for(name, request, [], seen_state.get(name, ()))
    mutated_grids = {place: input_grids[place] for place in ports.mutated}
    return PortGrids(
        inputs=Parameters(input_grids, state_grids, []).flat(),
        outputs=Results(output_grids, state_grids, mutated_grids, []).flat(),
    )


def _grid_for(
    name: str, request: _Request, neighbours: Sequence[Op | None], seen: Sequence[np.ndarray]
) -> Grid | None:
    """Return the grid that was asked for, or else the model's own, or else one that covers the samples."""
    if request is None or isinstance(request, Grid):
        return request
    grid = _trained_grid(neighbours, request) or _covering_grid(seen, request)
    if grid is None:
        raise ExportError(
            f"there is no scale for {name!r} as {request}\n"
            f'  fix: pass samples=, or integer_io={{"{name}": ("{request}", scale, zero_point)}}'
        )
    return grid


def _observed(model: TFLiteModel, calls: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return the arrays that each input held, and each output's extremes."""
    signature = model.signature
    inputs: list[list[np.ndarray]] = [[] for _ in signature.inputs]
    outputs: list[list[np.ndarray]] = [[] for _ in signature.outputs]
    for arrays in calls:
        written = [x.copy() for x in arrays]
        for seen, x in zip(outputs, model.run(*written), strict=True):
            if x.dtype == FLOAT32:
                seen.append(np.array([x.min(initial=0), x.max(initial=0)]))
        for place, seen in enumerate(inputs):
            seen.append(arrays[place])
            if place in signature.ports.mutated:
                seen.append(written[place])
    model.reset_state()
    return inputs, outputs


def _trained_grid(neighbours: Sequence[Op | None], dtype: np.dtype) -> Grid | None:
    """Return the grid to which the model itself rounds a port, if that is its only use of it."""
    op = neighbours[0] if len(neighbours) == 1 else None
    if op is None or op.kind not in (QUANTIZE, DEQUANTIZE):
        return None
    integers = op.results[0] if op.kind == QUANTIZE else op.operands[0]
    scale, zero = map(splat_value, op.operands[1:])
    if scale is None or zero is None:
        return None
    grid = Grid(integers.element, float(scale), int(zero)).signed
    if dtype == UINT8:
        grid = Grid(UINT8, grid.scale, grid.zero + 128)
    return grid if grid.dtype == dtype and grid.is_valid else None


def _covering_grid(seen: Sequence[np.ndarray], dtype: np.dtype) -> Grid | None:
    """Return a grid that covers these arrays, or None if they have no finite range.

    Pixels from 0 to 255, or from 0 to 1, keep their bytes, even if no sample has a white one.
    """
    if not seen:
        return None
    low = float(np.min([x.min(initial=0) for x in seen]))
    high = float(np.max([x.max(initial=0) for x in seen]))
    if not np.isfinite([low, high]).all():
        return None
    if dtype.itemsize == 1:
        for scale in _PIXEL_SCALES:
            grid = Grid(dtype, scale, np.iinfo(dtype).min)
            if high > 64 * scale and all(_is_image_on(grid, x) for x in seen):
                return grid
    return Grid.covering(low, high, dtype)


def _is_image_on(grid: Grid, x: np.ndarray) -> bool:
    return x.ndim > 2 and np.allclose(grid.dequantize(grid.quantize(x)), x, rtol=0, atol=grid.scale / 100)


def with_integer_ports(module: Module, grids: PortGrids) -> Module:
    """Return the module between ops that dequantise its inputs and quantise its outputs."""
    b = Builder(module.sizes)

    def scale_and_zero(grid: Grid) -> tuple[Tensor, Tensor]:
        return b.constant(grid.scale, FLOAT32), b.constant(grid.zero, FLOAT32)

    def from_input(x: Tensor, grid: Grid | None) -> Tensor:
        if grid is None:
            return b.parameter(x.element, x.shape)
        port = b.parameter(grid.dtype, x.shape)
        return dequantize(b, port, *scale_and_zero(grid))

    def to_output(x: Tensor, grid: Grid | None) -> Tensor:
        if grid is None:
            return x
        scale, zero = scale_and_zero(grid)
        if x.op:
            b.location = x.op.location
        limits = np.iinfo(grid.dtype)
        return quantize(b, x, scale, zero, limits.min, limits.max, grid.dtype)

    arguments = list(map(from_input, module.main.parameters, grids.inputs))
    results = Rewriter(b).inline(module.main, arguments)
    main = b.finish(list(map(to_output, results, grids.outputs)))
    state = dict(module.state)
    for name, grid in module.ports.parameters(grids.inputs).state.items():
        if grid is not None:
            state[name] = grid.quantize(state[name])
    return dataclasses.replace(module, main=main, state=state)
