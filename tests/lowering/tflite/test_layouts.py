"""Random chains of graph ops, which meet every way that a tensor can be stored, against PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as F

from hlo_export.conversion import targets
from hlo_export.conversion.options import ConversionOptions
from hlo_export.conversion.temporary import TemporaryFile
from hlo_export.conversion.unit import Unit
from hlo_export.interface.signature import Signature
from lowering.ir import Builder, Module
from lowering.library import activations, norms, resampling, scans, selection, windows
from lowering.tflite import profiles
from lowering.tflite.file import tables
from lowering.tflite.ir.kernels import first_late_node
from shape_inference import DimRange, SizeEnv, evaluate, is_static, le, symbol
from tests.harness import bare_litert

POINTS = [{"m": 3, "n": 4}, {"m": 1, "n": 2}, {"m": 4, "n": 5}]
MOST_ELEMENTS = 20_000


class Chain:
    """Each step gives a new graph tensor, and the PyTorch function that it stands for."""

    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        example = self.random.choice(POINTS)
        self.b = Builder(SizeEnv([DimRange("m", 1, 4, example["m"]), DimRange("n", 2, 5, example["n"])]))
        self.sizes = [1, 2, 3, 4] + [symbol("m"), symbol("n")] * (2 if seed % 4 else 0)
        self.values = {}

    def fresh(self, shape):
        """An input, or a weight, stored in some order of its axes."""
        order = self.random.sample(range(len(shape)), len(shape))
        stored = [shape[axis] for axis in order]
        data = [torch.randn([evaluate(n, at) for n in stored], generator=self.generator) for at in POINTS]
        if is_static(*shape) and self.values and self.random.random() < 0.6:
            x, data = self.b.constant(data[0].numpy()), data[:1] * len(POINTS)
        else:
            x = self.b.parameter(torch.float32, stored)
        self.values[x] = data
        back = [order.index(axis) for axis in range(len(shape))]
        return self.record(self.b.transpose(x, back), lambda x: x.permute(back), x)

    def record(self, result, function, *operands):
        columns = zip(POINTS, *(self.values[x] for x in operands), strict=True)
        self.values[result] = [
            function(*xs).reshape([evaluate(n, at) for n in result.shape]) for at, *xs in columns
        ]
        return result

    def axis(self, x):
        return self.random.randrange(x.rank)

    def transpose(self, x):
        order = self.random.sample(range(x.rank), x.rank)
        return self.record(self.b.transpose(x, order), lambda x: x.permute(order), x)

    def merge(self, x):
        i = self.axis(x)
        shape = [*x.shape[:i], x.shape[i] * (x.shape[i + 1 :] or [1])[0], *x.shape[i + 2 :]]
        return self.record(self.b.reshape(x, shape), torch.clone, x)

    def split(self, x):
        i = self.axis(x)
        parts = next(n for n in (symbol("n"), 2, 1) if self.b.sizes.equal(x.shape[i] // n * n, x.shape[i]))
        shape = [*x.shape[:i], parts, x.shape[i] // parts, *x.shape[i + 1 :]]
        return self.record(self.b.reshape(x, shape), torch.clone, x)

    def broadcast(self, x):
        i, size = self.axis(x), self.random.choice(self.sizes[:4])
        result = self.b.broadcast(self.b.unsqueeze(x, i), [*x.shape[:i], size, *x.shape[i:]])
        return self.record(result, lambda x: torch.stack([x] * size, i), x)

    def add(self, x):
        y = self.fresh([self.random.choice([n, n, 1]) for n in x.shape][self.axis(x) :])
        return self.record(y + x, torch.add, x, y)

    def scale(self, x):
        return self.record(self.b.clamp(x * -1.5 + 0.25, -1, 2), lambda x: (x * -1.5 + 0.25).clamp(-1, 2), x)

    def relu(self, x):
        return self.record(self.b.maximum(x, 0), torch.relu, x)

    def select(self, x):
        y = self.fresh([self.random.choice([n, 1]) for n in x.shape])
        return self.record(self.b.select(y > 0, x, y), lambda x, y: torch.where(y > 0, x, y), x, y)

    def reduce(self, x):
        axes = sorted({self.axis(x), self.axis(x)})
        keep, kind = len(axes) == x.rank or self.random.random() < 0.5, self.random.randrange(3)
        if kind == 2:
            return self.record(norms.mean(self.b, x, axes, keep), lambda x: x.mean(axes), x)
        result = self.b.reduce(x, ("add", "maximum")[kind], axes, keep)
        return self.record(result, lambda x: (x.sum, x.amax)[kind](axes), x)

    def slice(self, x):
        i, step = self.axis(x), self.random.choice([1, 1, 2])
        start = int(self.b.sizes.proves(le(2, x.shape[i])))
        if self.random.random() < 0.5:
            half = self.b.slice_axis(x, i, x.shape[i] // 2, x.shape[i], step)
            return self.record(half, lambda x: x.movedim(i, 0)[x.shape[i] // 2 :: step].movedim(0, i), x)
        result = self.b.slice_axis(x, i, 0, x.shape[i] - start, step)
        return self.record(result, lambda x: x.movedim(i, 0)[: x.shape[i] - start : step].movedim(0, i), x)

    def pad(self, x):
        i, value = self.axis(x), self.random.choice([0, 0.5])
        result = self.b.pad_axis(x, i, 1, 2, value)
        return self.record(result, lambda x: F.pad(x.movedim(i, -1), (1, 2), value=value).movedim(-1, i), x)

    def concatenate(self, x):
        i = self.axis(x)
        y = self.fresh([*x.shape[:i], self.random.choice(self.sizes), *x.shape[i + 1 :]])
        return self.record(self.b.concatenate([x, y], i), lambda *xs: torch.cat(xs, i), x, y)

    def reverse(self, x):
        axes = sorted({self.axis(x), self.axis(x)})
        return self.record(self.b.reverse(x, axes), lambda x: x.flip(axes), x)

    def take(self, x):
        i, y = self.axis(x), self.fresh([2, 3])
        result = self.b.take(x, self.b.convert(y > 0, torch.int32) * (x.shape[i] - 1), i)
        return self.record(result, lambda x, y: x.index_select(i, (y.flatten() > 0) * (x.shape[i] - 1)), x, y)

    def softmax(self, x):
        i = self.axis(x)
        return self.record(activations.softmax(self.b, x, i), lambda x: x.softmax(i), x)

    def cumsum(self, x):
        i = self.axis(x)
        return self.record(scans.cumsum(self.b, x, i), lambda x: x.cumsum(i), x)

    def sort(self, x):
        i = self.axis(x)
        return self.record(self.b.sort([x], i)[0], lambda x: x.sort(i).values, x)

    def argmax(self, x):
        i, y = self.axis(x), self.fresh(x.shape)
        places = self.b.unsqueeze(self.b.convert(selection.arg_extreme(self.b, y, i, True), x.dtype), i)
        return self.record(x + places, lambda x, y: x + y.argmax(i, keepdim=True), x, y)

    def matmul(self, x):
        i = self.axis(x)
        batch = [axis for axis in range(x.rank) if axis != i and self.random.random() < 0.4]
        free = [axis for axis in range(x.rank) if axis != i and axis not in batch]
        y = self.fresh([*(x.shape[axis] for axis in batch), x.shape[i], self.random.choice(self.sizes)])
        mine, theirs, new = ([i], batch), ([len(batch)], range(len(batch))), x.rank
        swap = self.random.random() < 0.3
        axes = zip(*((theirs, mine) if swap else (mine, theirs)), strict=True)
        order = [*batch, new, *free] if swap else [*batch, *free, new]
        result = self.b.dot_general(*((y, x) if swap else (x, y)), *axes)
        return self.record(result, lambda x, y: torch.einsum(x, range(new), y, [*batch, i, new], order), x, y)

    def convolution(self, x):
        if not (3 <= x.rank <= 5 and is_static(x.shape[1])):
            return x
        count, groups, step = x.rank - 2, self.random.choice([1, x.shape[1]]), self.random.choice([1, 2, 3])
        ones, steps = [1] * count, [step] * count
        if self.random.random() < 0.5:
            w = self.fresh([2 * groups, x.shape[1] // groups, *[3] * count])
            result = self.b.convolution(x, w, steps, ones, ones, ones, groups)
        else:
            w = self.fresh([x.shape[1], 2, *[3] * count])
            result = windows.conv_transpose(self.b, x, w, steps, ones, ones, ones, groups)
        transposed = result.op.name == "composite"
        arguments = None, steps, ones, ones, transposed, [0] * count, groups
        result = self.record(result, lambda x, w: torch.convolution(x, w, *arguments), x, w)
        bias = self.fresh([result.shape[1], *ones])
        return self.record(result * bias + bias, lambda x, bias: x * bias + bias, result, bias)

    def pool(self, x):
        if not 3 <= x.rank <= 5:
            return x
        count, step = x.rank - 2, self.random.choice([1, 2])
        result = windows.max_pool(self.b, x, *([n] * count for n in (3, step, 1, 1, 1)))
        return self.record(result, lambda x: getattr(F, f"max_pool{count}d")(x, 3, step, 1), x)

    def resize(self, x):
        if not 3 <= x.rank <= 5:
            return x
        mode = self.random.choice(["nearest", "linear"])
        result = resampling.resize(self.b, x, [2 * n for n in x.shape[2:]], mode)
        mode = mode if mode == "nearest" else ("", "bi", "tri")[x.rank - 3] + mode
        return self.record(result, lambda x: F.interpolate(x, scale_factor=2, mode=mode), x)

    def build(self, length=8):
        x = self.fresh([*self.sizes[-2:], *self.random.choices(self.sizes, k=self.random.randrange(3))])
        self.b.graph.parameters.append(dims := self.b.value(torch.float32, self.sizes[-2:]))
        self.values[dims] = [torch.ones([evaluate(n, at) for n in dims.shape]) for at in POINTS]
        for step in self.random.choices(STEPS, k=length):
            y = getattr(self, step)(x)
            x = y if y.rank <= 6 and self.values[y][-1].numel() <= MOST_ELEMENTS else x
        return self.b.finish([x])


STEPS = [
    *("transpose", "transpose", "merge", "merge", "split", "broadcast", "add", "scale", "relu", "select"),
    *("reduce", "slice", "pad", "concatenate", "reverse", "take", "softmax", "cumsum", "sort", "argmax"),
    *("matmul", "matmul", "convolution", "convolution", "pool", "resize"),
]


@pytest.mark.sampled
@pytest.mark.parametrize("seed", [*range(100), 1625])  # at the last, XNNPACK would skip a copy
def test_a_random_chain_matches_pytorch(seed):
    chain = Chain(seed)
    graph = chain.build()
    names = [f"x{index}" for index in range(len(graph.parameters))]
    module = Module.bare(graph, chain.b.sizes)
    main = Unit("chain", module, Signature.of(module), targets.CPU, ConversionOptions()).lowered().main
    assert first_late_node(main) is None
    entry = tables.Entry(main, chain.b.sizes, profiles.CPU, names, ["y"])
    file = TemporaryFile(tables.build_model({"serving_default": entry}, {}))
    for name, load in bare_litert.RUNTIMES.items():
        run = load(file.path)
        for point, expected in enumerate(chain.values[graph.results[0]]):
            (actual,) = run([chain.values[x][point].numpy() for x in graph.parameters])
            scale = max(expected.abs().max().item(), 1)
            torch.testing.assert_close(
                torch.from_numpy(actual),
                expected,
                rtol=0,
                atol=1e-4 * scale,
                msg=lambda text: f"{name}: {text}",  # noqa: B023
            )
