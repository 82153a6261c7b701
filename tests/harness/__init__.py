"""Export once, then compare with eager PyTorch at both ends of each range and between them."""

import copy
import itertools
import warnings
from dataclasses import dataclass

import torch
from torch.export import Dim

import hlo_export
from hlo_export.interface import nesting
from lowering.ir import dtypes
from tests.harness import bare_xla

BATCH, SEQ = Dim("batch", min=1, max=6), Dim("seq", min=4, max=19)
OLD_TORCH = torch.__version__ < "2.10"
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
TARGETS = ("polymorphic", "padded", "bounded", "tflite")


def root_of(dim):
    return getattr(dim, "root", dim)


@dataclass
class Input:
    """A random tensor. `make(shape)` replaces the random values; `high` may be a Dim."""

    dtype: torch.dtype
    shape: tuple
    low: object = None
    high: object = None
    make: object = None

    def at(self, dims, generator):
        def size(n):
            return getattr(n, "fn", int)(dims[root_of(n).__name__]) if isinstance(n, Dim) else n

        shape = [size(n) for n in self.shape]
        if self.make:
            return self.make(shape).to(self.dtype)
        if self.dtype == torch.bool:
            return torch.rand(shape, generator=generator) < 0.5
        if self.dtype.is_complex:
            return torch.randn(shape, dtype=self.dtype, generator=generator)
        if not self.dtype.is_floating_point:
            low = self.low if self.low is not None else -9 * (self.high is None and self.dtype.is_signed)
            return torch.randint(size(low), size(self.high or 10), shape, generator=generator).to(self.dtype)
        if self.low is None and self.high is None:
            return torch.randn(shape, generator=generator).to(self.dtype)
        low = self.low or 0
        high = low + 1 if self.high is None else self.high
        return (low + (high - low) * torch.rand(shape, generator=generator)).to(self.dtype)


def tensor_of(dtype):
    return lambda *shape, **options: Input(dtype, shape, **options)


f16, bf16, f32, f64 = map(tensor_of, (torch.float16, torch.bfloat16, torch.float32, torch.float64))
u8, i8, i16, i32, i64 = map(tensor_of, (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
boolean, c64 = map(tensor_of, (torch.bool, torch.complex64))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Case:
    """A function or a module, and its inputs: `Input`s, or tensors that stay as they are."""

    def __init__(self, function, *inputs, **tolerances):
        self.module, self.inputs, self.tolerances = Function(function).eval(), inputs, tolerances
        axes = [n for x in inputs if isinstance(x, Input) for n in x.shape if isinstance(n, Dim)]
        self.dims = {root_of(n).__name__: root_of(n) for n in axes}

    @property
    def dynamic_shapes(self):
        def axes(x):
            return {i: n for i, n in enumerate(x.shape) if isinstance(n, Dim)} or None

        return (tuple(map(axes, self.inputs)),) if self.dims else None

    def dims_at(self, place):
        """`place` is "example", "min", "untraced" or "max"."""
        values = {}
        for position, (name, dim) in enumerate(self.dims.items()):
            high = dim.max if isinstance(dim.max, int) else dim.min + 20
            example = min(max(dim.min, 2) + 1 + position, high)
            untraced = example + 1 + position if example + 1 + position < high else max(example - 1, dim.min)
            values[name] = {"example": example, "min": dim.min, "untraced": untraced, "max": high}[place]
        return values

    def inputs_at(self, place):
        dims = place if isinstance(place, dict) else self.dims_at(place)
        generator = torch.Generator().manual_seed(sum(dims.values()))
        return tuple(x.at(dims, generator) if isinstance(x, Input) else x.clone() for x in self.inputs)

    def export(self, **options):
        example = self.inputs_at("example")
        return hlo_export.export_to_stablehlo(
            self.module, example, dynamic_shapes=self.dynamic_shapes, **options
        )


def on_bare_xla(program):
    """A bounded or padded program's bytecode, called with junk in the padding."""
    bytecode, signature = program.bytecode(), program.signature
    run, rooms = bare_xla.compiled(bytecode), bare_xla.argument_shapes(bytecode)
    state = list(program.state.values())

    def is_dynamic(spec):
        return not all(isinstance(size, int) for size in spec.shape)

    def call(*args):
        inputs, padded = list(map(torch.as_tensor, signature.flatten(args, {}))), []
        for x, room in zip([*inputs, *state], rooms, strict=False):
            padded.append(torch.full(room, torch.nan if x.is_floating_point() else 77).to(x.dtype))
            padded[-1][tuple(map(slice, x.shape))] = x
        shapes = [
            torch.tensor(x.shape).int()
            for x, spec in zip(inputs, signature.inputs, strict=True)
            if is_dynamic(spec)
        ]
        results = signature.ports.results(
            map(dtypes.to_torch, run(list(map(dtypes.to_numpy, padded + shapes))))
        )
        true_shapes = iter(results.extra)

        def cropped(x, spec):
            return x[tuple(map(slice, next(true_shapes).tolist()))] if is_dynamic(spec) else x

        outputs, state[:] = list(map(cropped, results.outputs, signature.outputs)), results.state.values()
        for place, update in results.mutated.items():
            inputs[place].copy_(cropped(update, signature.inputs[place]))
        return nesting.unflatten(signature.calling.result, outputs)

    return call


def runnable(case, target, **options):
    """Most targets go through bytecode, so that each check is also a round trip."""
    if target == "padded":
        return case.export(dynamism=target, **options)
    if target == "bounded":
        return on_bare_xla(case.export(dynamism=target, **options))
    bytecode = case.export(**options).bytecode()
    if target == "gpu":
        return hlo_export.to_tflite(bytecode, target="gpu", accelerator="gpu")
    return hlo_export.to_tflite(bytecode) if target == "tflite" else hlo_export.load(bytecode)


def assert_matches(got, wanted, **tolerances):
    if isinstance(wanted, tuple | list):
        assert len(got) == len(wanted)
        for pair in zip(got, wanted, strict=True):
            assert_matches(*pair, **tolerances)
        return
    if not tolerances and getattr(wanted, "dtype", None) in (torch.float32, torch.complex64):
        tolerances = {"rtol": 1e-4, "atol": 1e-5}
    if tolerances:
        tolerances = {"rtol": 0, "atol": 0, **tolerances}
    torch.testing.assert_close(got, wanted, equal_nan=True, **tolerances)


def check_every_size(case, target="polymorphic", **options):
    """The export must be whole, and so give no warning about sizes."""
    ranges = [range(dim.min, dim.max + 1) for dim in case.dims.values()]
    places = [dict(zip(case.dims, values, strict=True)) for values in itertools.product(*ranges)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", hlo_export.SizeLimitWarning)
        return check(case, target, places, **options)


def check(case, target="polymorphic", places=("min", "untraced", "max"), **options):
    """Returns what it ran. Inputs are compared too, since a model may change them."""
    run, eager = runnable(case, target, **options), copy.deepcopy(case.module)
    for place in places if case.dims else ["example"]:
        theirs = case.inputs_at(place)
        ours = tuple(x.clone() for x in theirs)
        with torch.no_grad():
            wanted = eager(*theirs)
        assert_matches(run(*ours), wanted, **case.tolerances)
        assert_matches(ours, theirs, **case.tolerances)
    return run
