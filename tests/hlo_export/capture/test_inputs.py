"""Inputs and models as people pass them."""

import argparse
import collections
import dataclasses
import types
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import hlo_export
from hlo_export import CaptureError, ShapeError, export_to_stablehlo
from hlo_export.interface.fields import fields_of
from tests.harness import BATCH, HAS_TORCHSCRIPT, assert_matches

ROWS = {0: BATCH}


@dataclasses.dataclass
class Fields:
    a: torch.Tensor
    b: torch.Tensor
    scale: float


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenFields:
    a: torch.Tensor
    b: torch.Tensor
    scale: float


class ReadOnly(Mapping):
    def __init__(self, **items):
        self._items, self.sign = items, 1

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class ByAttribute(dict):
    __getattr__ = dict.__getitem__


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


BY_KEY = {
    "UserDict": collections.UserDict,
    "Mapping": ReadOnly,
    "proxy": lambda **items: types.MappingProxyType(items),
    "ChainMap": lambda **items: collections.ChainMap(items),
}
BY_NAME = {
    kind.__name__: kind
    for kind in (
        Fields,
        FrozenFields,
        types.SimpleNamespace,
        argparse.Namespace,
        ByAttribute,
        OwnDict,
        Mirrored,
    )
}


class Reader(nn.Module):
    def __init__(self, example):
        super().__init__()
        self.kind = type(example)

    def forward(self, batch):
        assert type(batch) is self.kind
        if hasattr(batch, "a"):
            return (batch.a - batch.b) * batch.scale
        return (batch["a"] - batch["b"]) * batch["scale"]


@pytest.mark.sampled
@pytest.mark.parametrize("make", [*BY_KEY.values(), *BY_NAME.values()], ids=[*BY_KEY, *BY_NAME])
def test_a_record_of_any_class(make, tmp_path):
    same = torch.ones(2)
    example = make(a=same, b=same, scale=2.0)
    shapes = ({"b": ROWS, "a": ROWS},)
    program = export_to_stablehlo(Reader(example), (example,), dynamic_shapes=shapes, verify=True)
    assert [spec.name for spec in program.signature.inputs] == ["batch_a", "batch_b"]
    program.save(tmp_path / "net")
    items = {"scale": 2.0, "b": torch.randn(5), "a": torch.randn(5)}
    for run in (hlo_export.load(tmp_path / "net"), hlo_export.to_tflite(program)):
        for batch in (make(**items), items):
            assert_matches(run(batch), (items["a"] - items["b"]) * 2)
        with pytest.raises(ShapeError, match="was fixed to 2"):
            run(make(**{**items, "scale": 3.0}))
    assert Reader(example)(example).tolist() == [0, 0]


def collected(example):
    shapes = torch.export.ShapesCollection()
    shapes[example.a] = shapes[example.b] = ROWS
    return shapes


@pytest.mark.parametrize(
    "shapes_for",
    [
        lambda _: (Fields(ROWS, ROWS, None),),
        lambda _: ([ROWS, ROWS, None],),
        lambda _: {"batch": types.SimpleNamespace(a=ROWS, b=(BATCH,))},
        collected,
    ],
)
def test_each_spelling_of_a_records_shapes(shapes_for):
    example = Fields(torch.ones(2), torch.zeros(2), 2.0)
    program = export_to_stablehlo(Reader(example), example, dynamic_shapes=shapes_for(example))
    assert program(Fields(torch.ones(3), torch.zeros(3), 2.0)).tolist() == [2] * 3
    assert hlo_export.verify(hlo_export.load(program.bytecode()), Reader(example)).ok


def test_errors_name_the_fields():
    example = Fields(torch.ones(2), torch.zeros(2), 2.0)
    with pytest.raises(CaptureError, match=r"does not nest as batch does.*'a', 'b', 'scale'"):
        export_to_stablehlo(Reader(example), (example,), dynamic_shapes=({"c": ROWS},))
    with pytest.raises(CaptureError, match=r"axis 0 of batch\.a is 2"):
        export_to_stablehlo(Reader(example), (example,), dynamic_shapes=({"a": {0: Dim("n", min=3)}},))
    example = Fields(torch.ones(3), torch.zeros(3), 2.0)
    with pytest.raises(CaptureError, match=r"dynamic_shapes = \{'batch': \{'a'"):
        export_to_stablehlo(Reader(example), (example,), dynamic_shapes=({"a": {0: Dim.DYNAMIC(min=2)}},))


@dataclasses.dataclass
class Derived:
    ids: torch.Tensor
    more: list

    def __post_init__(self):
        self.ids = self.ids + 1
        self.mask = self.ids > 2


class Masks(nn.Module):
    def forward(self, batch):
        return batch.ids * batch.mask + batch.more[0]["x"]


def test_nested_records_and_what_post_init_adds():
    def batch(n):
        return Derived(torch.arange(n), [collections.UserDict(x=torch.randn(n))])

    shapes = ({"ids": ROWS, "mask": ROWS, "more": [{"x": ROWS}]},)
    program = export_to_stablehlo(Masks(), (batch(2),), dynamic_shapes=shapes, verify=True)
    assert_matches(program(given := batch(6)), Masks()(given))


def test_a_mapping_keeps_its_attributes_but_may_hide_no_tensor_there():
    class Signed(nn.Module):
        def forward(self, batch):
            return batch["a"] * batch.sign

    example = ReadOnly(a=torch.ones(2))
    example.sign = -1
    assert export_to_stablehlo(Signed(), (example,))(example).tolist() == [-1, -1]
    example.sign = torch.ones(2)
    with pytest.raises(CaptureError, match=r"a tensor in \.sign"):
        export_to_stablehlo(Signed(), (example,))


def test_numpy_arrays_stand_for_tensors():
    model, example = nn.Linear(3, 2), np.ones((3, 2), np.float32).T[::-1]
    example.flags.writeable = False
    program = export_to_stablehlo(model, example, dynamic_shapes=(ROWS,), verify=True)
    x = torch.randn(5, 3)
    assert_matches(torch.as_tensor(program(x.numpy())), model(x))
    assert hlo_export.verify(program, model, (example,)).ok
    with pytest.raises(CaptureError, match="an array of <U1"):
        export_to_stablehlo(model, (np.array(["a"]),))


class OnArrays(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, pixels, extra):
        if isinstance(pixels, np.ndarray):
            pixels = torch.from_numpy((pixels - pixels.max(0)).astype(np.float32) / 255)
        return self.layer(pixels) + torch.as_tensor(extra["shift"])


def test_a_model_that_takes_arrays_computes_as_numpy_does():
    def call(rows):
        pixels = np.random.default_rng(rows).integers(0, 255, (rows, 3), np.int32)
        return pixels, {"shift": np.ones(2, np.float32)}

    model = OnArrays()
    program = export_to_stablehlo(model, call(2), dynamic_shapes=(ROWS, None), verify=True)
    assert_matches(torch.as_tensor(program(*call(5))), model(*call(5)))
    assert hlo_export.verify(hlo_export.load(program.bytecode()), model, call(3)).ok


def test_what_numpy_would_compute_otherwise_is_refused():
    with pytest.raises(CaptureError, match=r"(?s)takes a NumPy array.*x\.std"):
        export_to_stablehlo(lambda x: torch.as_tensor(x / x.std()), (np.arange(4, dtype=np.float32),))


def test_numpy_scalars_stand_for_numbers():
    example = Fields(np.ones(2, np.float32), torch.zeros(2), np.float32(2))
    assert export_to_stablehlo(Reader(example), (example,))(example).tolist() == [2, 2]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, features, shift=1.0):
        return self.layer(features) + shift if len(features) > 3 else features


def never(graph, inputs):
    raise AssertionError("an export compiles nothing")


def compiled_in_place(model):
    model.compile(backend=never)
    return model


def with_compiled_child(model):
    model.layer = torch.compile(model.layer, backend=never)
    return model


def with_compiled_forward(model):
    model.forward = torch.compile(model.forward, backend=never)
    return model


@pytest.mark.parametrize(
    "compiled",
    [
        lambda x: torch.compile(x, backend=never),
        compiled_in_place,
        with_compiled_child,
        with_compiled_forward,
    ],
)
def test_a_compiled_module(compiled):
    model, x = Branches(), torch.randn(5, 3)
    wanted = model(x)
    shapes = {"features": ROWS}
    program = export_to_stablehlo(compiled(model), (torch.ones(2, 3),), dynamic_shapes=shapes, verify=True)
    assert_matches(program(features=x), wanted)
    assert_matches(program(x[:2]), x[:2])


@pytest.mark.parametrize("make", [Fields, FrozenFields, types.SimpleNamespace, collections.UserDict])
def test_a_record_as_the_result(make):
    def model(x):
        return [make(a=x + 1, b=x.shape, scale=2.0) if len(x) > 2 else make(a=x, b=x.shape, scale=2.0)]

    program = export_to_stablehlo(model, (torch.ones(2),), dynamic_shapes=(ROWS,), verify=True)
    (result,) = hlo_export.load(program.bytecode())(torch.ones(3))
    assert type(result) is (dict if make is collections.UserDict else make)
    assert_matches(fields_of(result), {"a": torch.full((3,), 2.0), "b": (3,), "scale": 2.0})


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = torch.ao.quantization.QuantStub(), torch.ao.quantization.DeQuantStub()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        return self.leave(self.layer(self.enter(x)))


@pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
@pytest.mark.parametrize("mode", ["dynamic_int8", "int8"])
def test_torch_aos_modules_are_refused_with_a_way_that_works(mode):
    tools, model, x = torch.ao.quantization, Tagger().eval(), torch.randn(6, 64)
    if mode == "int8":
        model.qconfig = tools.get_default_qconfig(torch.backends.quantized.engine)
        (observed := tools.prepare(model))(x)
        quantized = tools.convert(observed)
    else:
        quantized = tools.quantize_dynamic(model)
    for form in (quantized, torch.jit.script(quantized)) if HAS_TORCHSCRIPT else (quantized,):
        with pytest.raises(hlo_export.LoweringError, match=f'(?s)torch.ao.*float model.*quantize="{mode}"'):
            export_to_stablehlo(form, (x,), dynamic_shapes=(ROWS,))
    program = export_to_stablehlo(model, (x,), dynamic_shapes=(ROWS,))
    file = hlo_export.to_tflite(program, quantize=mode, samples=[x] if mode == "int8" else None)
    assert_matches(file(x[:3]), model(x[:3]), atol=0.1)


def test_a_stock_activation_is_a_constant_argument():
    x = torch.randn(3)
    program = export_to_stablehlo(lambda x, layer: x + layer(x), (x, nn.LeakyReLU(0.5)), verify=True)
    assert_matches(program(-x, nn.LeakyReLU(0.5)), -x + nn.LeakyReLU(0.5)(-x))
    with pytest.raises(ShapeError, match="was fixed to"):
        program(x, nn.LeakyReLU(0.25))
    with pytest.raises(CaptureError, match="hold a PReLU"):
        export_to_stablehlo(lambda x, layer: layer(x), (x, nn.PReLU()))
