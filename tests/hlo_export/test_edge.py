"""Scripts written for litert-torch, with only their import changed."""

from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import nn
from torch.export import Dim

import hlo_export.edge as ai_edge_torch
from hlo_export import ExportError, FormatError, ShapeError, TFLiteModel, to_tflite
from tests.harness.models import (
    BATCH,
    IMAGE_AXES,
    TOKENS,
    Fn,
    assert_close,
    conv_net,
    decoder,
    export,
    image,
    text,
)


def test_convert_call_export_and_load(tmp_path):
    model, _ = decoder()
    ids, mask = text()
    axes = {0: BATCH, 1: TOKENS}
    edge = ai_edge_torch.convert(model, (ids,), {"mask": mask}, dynamic_shapes={"ids": axes, "mask": axes})
    edge.export(path := str(tmp_path / "model.tflite"))
    stock = Interpreter(model_content=edge.model_content())
    assert stock.get_signature_list() == {
        "serving_default": {"inputs": ["args_0", "mask"], "outputs": ["output_0"]}
    }
    assert stock.get_input_details()[0]["dtype"] == np.int32
    ids, mask = text(3, 12)
    for each in (edge, ai_edge_torch.load(path)):
        assert_close(torch.from_numpy(each(ids.numpy(), mask=mask)), model(ids, mask))
    with pytest.raises(ShapeError, match="takes"):
        edge(ids)


def test_signatures_chain_and_outputs_are_tuples_or_dictionaries():
    model, (x,) = conv_net()[0], image()
    edge = (
        ai_edge_torch.signature("classify", model, (x,), dynamic_shapes=(IMAGE_AXES,))
        .signature("extremes", Fn(lambda x: tuple(x.flatten().max(0))), (x,))
        .convert(Fn(torch.neg), (x,), enable_x64=True, strict_export=True)
    )
    assert_close(
        {key: torch.from_numpy(y) for key, y in edge(x, signature_name="classify").items()}, model(x)
    )
    best, place = edge(x, signature_name="extremes")
    assert (best, place, place.dtype) == (x.max().item(), x.argmax().item(), np.int64)
    assert np.array_equal(edge(x), -x.numpy())


def test_to_channel_last_io():
    layer, (x,) = nn.Conv2d(3, 4, 3).eval().requires_grad_(False), image()
    wrapped = ai_edge_torch.to_channel_last_io(layer, args=[0], outputs=[0])
    edge = ai_edge_torch.convert(wrapped, (x.movedim(1, -1),))
    assert_close(torch.from_numpy(edge(x.movedim(1, -1))), layer(x).movedim(1, -1))


@pytest.mark.parametrize("option", [{"quant_config": object()}, {"use_v2": True}, {"unheard_of": None}])
def test_an_option_that_is_not_honoured_is_an_error(option):
    with pytest.raises(ExportError, match=next(iter(option))):
        ai_edge_torch.convert(Fn(torch.neg), (torch.ones(2),), **option)


def test_a_file_without_our_checksum_runs_if_litert_accepts_it(tmp_path):
    content = ai_edge_torch.convert(Fn(torch.neg), (torch.ones(2),)).model_content()
    (path := tmp_path / "model.tflite").write_bytes(content + bytes(8))
    assert ai_edge_torch.load(path)(np.ones(2, np.float32)).tolist() == [-1, -1]
    (path := tmp_path / "cut.tflite").write_bytes(content[:200])
    with pytest.raises(FormatError, match="cannot load"):
        ai_edge_torch.load(path)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.calls = nn.Buffer(torch.ones(2)), nn.Buffer(torch.tensor(0))
        self.linear = nn.Linear(2, 600).requires_grad_(False)

    def forward(self, pair, table, last, more):
        self.total += pair[0]
        self.calls += 1
        return {
            "a": [self.total * pair[1].add_(1), table["u"] * self.calls],
            "b": self.linear(last + more[0]),
        }


def nested_inputs():
    return ((torch.ones(2), torch.ones(2)), {"u": torch.ones(2)}, torch.ones(2)), {"more": [torch.ones(2)]}


@pytest.mark.parametrize("quantize", [None, "dynamic_int8", "int8"])
def test_names_are_those_of_litert_torch_and_state_stays_inside(quantize, tmp_path):
    args, kwargs = nested_inputs()
    samples = [(*args, kwargs["more"])] * 3 if quantize == "int8" else None
    edge = ai_edge_torch.convert(Nested(), args, kwargs, quantize=quantize, samples=samples)
    stock, names = (
        Interpreter(model_content=edge.model_content()),
        ["args_0_0", "args_0_1", "args_1_u", "args_2", "more_0"],
    )
    assert stock.get_signature_list() == {
        "serving_default": {"inputs": names, "outputs": ["a_0", "a_1", "b"]}
    }
    assert [each["name"] for each in stock.get_input_details()] == [
        f"serving_default_{name}" for name in names
    ]
    assert stock.get_output_details()[2]["name"].startswith("serving_default_b_output")
    given = dict.fromkeys(names, np.ones(2, np.float32))
    for run in (stock.get_signature_runner(), edge):
        found = [[result["a_0"][0], result["a_1"][0]] for result in (run(**given), run(**given))]
        np.testing.assert_allclose(found, [[4, 1], [6, 2]], atol=0.1 if quantize else 0)
    edge.export(tmp_path / "model.tflite")
    loaded = TFLiteModel.load(tmp_path / "model.tflite")
    for _ in range(2):
        assert loaded(*args, **kwargs)["a"][1].round().tolist() == [1, 1]
        loaded.reset_state()


def test_a_released_file_with_its_state_outside_still_runs():
    edge, x = (
        ai_edge_torch.load(Path(__file__).parents[1] / "fixtures" / "model-v1.tflite"),
        torch.arange(2.0)[None],
    )
    assert [edge(x)["pooled"].item() for _ in range(2)] == [14, 15]


def test_output_numbers_may_have_a_gap(tmp_path):
    to_tflite(export(lambda x: (x + 1, None, x + 2), torch.ones(1))).save(tmp_path / "model.tflite")
    assert [y.item() for y in ai_edge_torch.load(tmp_path / "model.tflite")(torch.ones(1))] == [2, 3]


def test_add_signature_and_an_interpreter_of_ones_own():
    edge, built = (
        ai_edge_torch.Converter().add_signature("minus", Fn(torch.neg), (torch.ones(1),)).convert(),
        [],
    )
    edge.set_interpreter_builder(
        lambda: built.append(Interpreter(model_content=edge.model_content())) or built[0]
    )
    assert [edge(torch.ones(1), signature_name="minus").item() for _ in range(2)] == [-1, -1]
    assert built[0].get_tensor(built[0].get_output_details()[0]["index"]).item() == -1 and len(built) == 1


def test_composite_markers_are_passed_over():
    schema = "(Tensor x, str name, int pos, str id, bool is_input, Any? attr=None) -> Tensor"
    with torch.library._scoped_library("litert_torch", "FRAGMENT") as library:
        library.define("mark_tensor" + schema)
        library.impl("mark_tensor", lambda x, *place: x.clone(), "CompositeExplicitAutograd")
        marked = Fn(lambda x: torch.ops.litert_torch.mark_tensor(x, "test.twice", 0, "a", True) * 2)
        assert ai_edge_torch.convert(marked, (torch.ones(1),))(torch.ones(1)).item() == 2


def test_a_strict_export_is_right_at_a_size_of_one():
    model, shapes = Fn(lambda x: x + 1 if x.shape[0] == 1 else x * 3), ({0: Dim("n", min=1, max=8)},)
    edge = ai_edge_torch.convert(model, (torch.ones(4),), dynamic_shapes=shapes, strict_export=True)
    assert [edge(torch.ones(n)).tolist() for n in (1, 2)] == [[2], [3, 3]]


def test_a_strict_export_takes_what_only_dynamo_traces():
    model, x = Fn(lambda x: torch.from_numpy(np.sin(x.numpy()))), torch.randn(4)
    np.testing.assert_allclose(ai_edge_torch.convert(model, (x,), strict_export=True)(x), model(x), atol=1e-6)
