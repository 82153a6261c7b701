"""Winograd's form of a 3x3 convolution, along the height or along both axes.

A tile of m outputs takes m + 2 products along an axis, in place of 3 * m. Each is a convolution of its own:
of one mixture of the tile's inputs, by one mixture of the taps. Sums of the results give each output.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lowering.ir import FLOAT32
from lowering.tflite.convolutions.layers import Layer, add, derived, has_few_values, is_masked, padded
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Value
from lowering.tflite.legalize.windows import VALID
from shape_inference import Size, SizeEnv, ceildiv, names_in

# By the size of a tile: where its polynomials are evaluated, besides infinity.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}

Tile = tuple[int, ...]  # its outputs along the height, or along both axes

# Only in this tile does each output depend on its own window alone. A tile of 4 sums products that read
# beyond the window and cancel. And XNNPACK reads beyond a kernel of two taps, so both axes are mixed at once.
_LOCAL_TILE = (2, 2)
LOCAL_TILES = (_LOCAL_TILE,)
ALL_TILES = ((2,), (4,), _LOCAL_TILE, (4, 4))

# Costs in multiply-adds; docs/performance.md gives their source.
_PER_ELEMENT = {(): 0, (2,): 58, (4,): 58, (2, 2): 105, (4, 4): 125}  # in or out, for mixing and interleaving
_PER_PRODUCT = 400_000  # for starting the ops around it
_PER_WEIGHT = 32  # for fetching it
_UNNOTICED = 5_000_000  # about 0.05 ms
_PER_GROWTH = 0.03  # of the layer's time, that each further copy of its weights must save
_LEAST_SAVING = 0.05


def _cost(tile: Tile, image: Sequence[int], inputs: int, outputs: int) -> int:
    """Return the cost of a layer in this tile, in multiply-adds. The empty tile is the plain convolution."""
    products = math.prod(m + 2 for m in tile)
    whole = image[len(tile) :]  # the sizes that are not tiled
    places = math.prod(ceildiv(size, m) for size, m in zip(image, tile, strict=False)) * math.prod(whole)
    each = 3 ** len(whole) * inputs * outputs * (places + _PER_WEIGHT) + _PER_PRODUCT
    return products * each + _PER_ELEMENT[tile] * math.prod(image) * (inputs + outputs)


def best_tile(
    sizes: SizeEnv, image: Sequence[Size], inputs: int, outputs: int, tiles: Sequence[Tile]
) -> Tile | None:
    """Return the best tile for one image of a typical size, or None if none saves enough.

    It must also lose little at the example's size.
    """
    if sizes.depends_on_values(names_in(*image)):
        return None
    cost = functools.partial(_cost, inputs=inputs, outputs=outputs)
    example = [sizes.example(size) or 1 for size in image]
    typical = [sizes.typical(size) or 1 for size in image]
    best = None
    best_score = 1 - _LEAST_SAVING
    for tile in tiles:
        if cost(tile, example) > 1.1 * cost((), example) + _UNNOTICED:
            continue
        weight_growth = math.prod((m + 2) / 3 for m in tile) - 1
        score = cost(tile, typical) / cost((), typical) + _PER_GROWTH * weight_growth
        if score < best_score:
            best = tile
            best_score = score
    return best


@functools.cache
def _transform_matrices(m: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Toom-Cook's two matrices, with a row for each product: of the inputs, and of the taps."""
    points = _POINTS[m]
    inputs = np.zeros((m + 2, m + 2))
    taps = np.zeros((m + 2, 3))
    for row, point in enumerate(points):
        others = [other for other in points if other != point]
        inputs[row, :-1] = np.poly(others)[::-1]
        taps[row] = np.power(point, [0, 1, 2]) / math.prod(point - other for other in others)
    inputs[-1] = np.poly(points)[::-1]  # the point at infinity
    taps[-1, -1] = 1
    return inputs, taps


def _input_transform(e: Emitter, layer: Layer, shares: Mapping[int, np.ndarray]) -> Layer:
    """Return `layer` with each tile's inputs mixed by `shares`, which has a row for each of some axes.

    A depthwise convolution without zero taps does that.
    """
    x = layer.image
    channels = x.shape[3]
    taps = [np.ones(1), np.ones(1)]
    margins = [(0, 0), (0, 0)]
    shape = list(x.shape)
    options = {"strideH": 1, "strideW": 1}
    for axis, row in shares.items():
        m = len(row) - 2
        before, after = layer.margins[axis]
        used = np.flatnonzero(row)
        first = int(used[0])
        last = int(used[-1])
        gap = 2 if (np.diff(used) == 2).all() else 1
        taps[axis] = row[first : last + 1 : gap]
        margins[axis] = before - first, after + last - 2
        shape[axis + 1] = e.env.simplify(ceildiv(x.shape[axis + 1] + before + after - 2, m))
        options |= {f"stride{'HW'[axis]}": m, f"dilation{'HW'[axis]}Factor": gap}
    kernel = np.outer(*taps)[None, :, :, None].repeat(channels, 3)
    weights = [e.constant(array, FLOAT32) for array in (kernel, np.zeros(channels))]
    inputs = [padded(e, x, margins), *weights]
    image = e.op("DEPTHWISE_CONV_2D", inputs, shape, padding=VALID, depthMultiplier=1, **options)
    return dataclasses.replace(layer, image=image)


def _output_transform(
    e: Emitter, m: int, product: Callable[[int], list[Value]], activation: int
) -> list[Value]:
    """Return the outputs of each tile. Output i sums each product times its point to the power of i.

    `product(number)` computes one, for each place along the later axes. Each is computed just before it is
    summed, so that few tensors are alive at once and they stay in the cache.
    """

    def summed(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        return [e.binary("ADD", x, y) for x, y in zip(left, right, strict=True)]

    # The points come in pairs p and -p, so even powers need the sums and odd ones the differences.
    sums = []
    differences = []
    for number in range(1, m + 1, 2):
        pairs = zip(product(number), product(number + 1), strict=True)
        both = [(e.binary("ADD", x, y), e.binary("SUB", x, y)) for x, y in pairs]
        sums.append([total for total, _ in both])
        differences.append([difference for _, difference in both])
    places = []
    for power in range(m):
        mixtures = enumerate(differences if power % 2 else sums, 1)
        terms = [[e.binary("MUL", x, point**power) for x in each] for point, each in mixtures]
        if power in (0, m - 1):  # the products at zero and at infinity count once
            terms.append(product(m + 1 if power else 0))
        totals = functools.reduce(summed, terms[:-1])
        places += [add(e, x, y, activation) for x, y in zip(totals, terms[-1], strict=True)]
    return places


def _sources(e: Emitter, size: Size, skipped: int, m: int, tile_step: Size, place_step: Size) -> Value:
    """Return, for each of `size` outputs along an axis, its index among the tiles and their places."""
    position = e.binary("ADD", e.sizes.iota(size), skipped)
    by_tile = e.binary("MUL", e.binary("FLOOR_DIV", position, m), e.sizes.scalar(tile_step))
    by_place = e.binary("MUL", e.binary("FLOOR_MOD", position, m), e.sizes.scalar(place_step))
    return e.binary("ADD", by_tile, by_place)


def _interleaved(
    e: Emitter, places: Sequence[Value], tile: Tile, layer: Layer, skipped: Sequence[int]
) -> Value:
    """Return the layer's result from the outputs of its tiles. One GATHER interleaves and crops them."""
    batch, down, across, channels = places[0].shape
    _, height, width, _ = layer.shape
    if len(tile) == 1:
        return e.gather(e.concatenate(places, 1), _sources(e, height, skipped[0], tile[0], 1, down), 1)
    pixels = e.reshape(e.concatenate(places, 3), (batch, down * across * len(places), channels))
    rows = _sources(e, height, skipped[0], tile[0], across * len(places), tile[1])
    columns = _sources(e, width, skipped[1], tile[1], len(places), 1)
    return e.gather(pixels, e.binary("ADD", e.reshape(rows, (height, 1)), columns), 1)


def _in_tiles(e: Emitter, layer: Layer, tile: Tile, chosen: tuple[int, ...] = ()) -> list[Value]:
    """Return a tensor for each place along the remaining tiled axes, of which the last varies fastest.

    `chosen` holds the number of the product along each earlier axis.
    """
    done = len(chosen)
    if done == len(tile):
        if tile == _LOCAL_TILE:
            layer = _input_transform(
                e, layer, {axis: _transform_matrices(2)[0][number] for axis, number in enumerate(chosen)}
            )
        return [_product(e, layer, tile, chosen)]

    def product(number: int) -> list[Value]:
        part = (
            layer
            if tile == _LOCAL_TILE
            else _input_transform(e, layer, {done: _transform_matrices(tile[done])[0][number]})
        )
        return _in_tiles(e, part, tile, (*chosen, number))

    return _output_transform(e, tile[done], product, 0 if done else layer.activation)


def _product(e: Emitter, layer: Layer, tile: Tile, chosen: tuple[int, ...]) -> Value:
    """Return one product. The one at the point 1 counts once in each output, so it takes the bias."""

    def mixed_taps(kernel: np.ndarray) -> np.ndarray:
        for m, number in zip(tile, chosen, strict=True):
            kernel = np.einsum("t,ot...->o...", _transform_matrices(m)[1][number], kernel)
        return kernel

    outputs, _, _, inputs = layer.kernel.shape
    is_whole = len(tile) == 1
    kernel = derived(e, layer.kernel, (outputs, 1, 3 if is_whole else 1, inputs), mixed_taps)
    margins = (0, 0), layer.margins[1] if is_whole else (0, 0)
    return Layer(layer.image, kernel, margins, layer.bias if set(chosen) == {1} else None).emit(e)


def tiled(e: Emitter, layer: Layer, tiles: Sequence[Tile]) -> Value | None:
    """Return the layer's result in Winograd's form, or None unless one of these tiles makes it cheaper."""
    outputs, *taps, inputs = layer.kernel.shape
    tile = best_tile(e.env, layer.shape[1:3], inputs, outputs, tiles) if taps == [3, 3] else None
    if tile is None or has_few_values(layer.kernel) or is_masked(layer.kernel):
        return None
    # Most mixtures start at a tile's second input, so the first tile must start in the margin.
    margins = list(layer.margins)
    skipped = []
    for axis, (before, after) in enumerate(layer.margins[: len(tile)]):
        margins[axis] = 1, after
        skipped.append(1 - before)
    places = _in_tiles(e, dataclasses.replace(layer, margins=(margins[0], margins[1])), tile)
    return _interleaved(e, places, tile, layer, skipped)
