"""With samples, int4 weights are rounded by GPTQ, and embeddings and heads keep int8."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from hlo_export import export_to_stablehlo, to_tflite
from lowering.tflite.quant.weights import INT4_MODES
from tests.harness import bare_litert
from tests.harness.integer_cases import relative_error
from tests.harness.stored_weights import weight_types

ROWS = {0: Dim("rows", min=1, max=4096)}


def correlated(count, width=64):
    """Most of their variance lies in 6 directions, as that of real activations lies in few."""
    mixing = torch.randn(6, width, generator=torch.Generator().manual_seed(0))
    return torch.randn(count, 6) @ mixing + 0.1 * torch.randn(count, width)


def frozen(model):
    return model.eval().requires_grad_(False)


def gain(model, mode, sample, other, axes=ROWS):
    """Return the error on `other` with a sample, over that without one."""
    program = export_to_stablehlo(frozen(model), (sample[:4],), dynamic_shapes=(axes,))
    files = [to_tflite(program, quantize=mode, samples=samples) for samples in ([sample], None)]
    assert weight_types(files[0]) == weight_types(files[1]) and "INT4" in weight_types(files[0]).values()
    calibrated, nearest = (relative_error(file(other), model(other)) for file in files)
    return calibrated / nearest


@pytest.mark.parametrize("mode", INT4_MODES)
def test_samples_halve_the_error_on_other_inputs_in_every_runtime(mode, tmp_path):
    model, x = frozen(nn.Linear(64, 48)), correlated(50)
    assert gain(model, mode, correlated(2000), x) < 0.5
    program = export_to_stablehlo(model, (x,), dynamic_shapes=(ROWS,))
    file = to_tflite(program, quantize=mode, samples=[correlated(500)])
    assert mode.startswith("weight_only") or "FULLY_CONNECTED" not in file.report().undelegated
    file.save(path := tmp_path / "model.tflite")
    for runtime in bare_litert.RUNTIMES.values():
        for rows in (x, x[:1]):
            assert relative_error(*runtime(path)([rows.numpy()]), file(rows)) < 0.02


@pytest.mark.parametrize("count", [4, 40, 400])
def test_few_samples_or_inputs_without_a_pattern_do_no_harm(count):
    assert (
        gain(nn.Linear(128, 64), "dynamic_int4", torch.randn(count, 128).relu(), torch.randn(99, 128).relu())
        < 1
    )


@pytest.mark.parametrize("options", [{"padding": 1}, {"dilation": 2, "stride": 2}])
def test_a_convolution(options):
    def smooth(count):
        return nn.functional.interpolate(torch.randn(count, 8, 3, 3), (16, 20), mode="bilinear")

    assert gain(nn.Conv2d(8, 16, (3, 2), **options), "weight_only_int4", smooth(30), smooth(5)) < 0.75


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        total = torch.zeros(64)
        for row in x:
            total = 0.5 * total + self.layer(row + 0.01 * total)
        return total


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.short, self.long = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.long(x).tanh() if len(x) > 8 else self.short(x.sin())[:, :64].relu() + self.short(x)


def test_a_layer_in_a_loop():
    model = Loop()
    assert (
        "WHILE"
        in to_tflite(export_to_stablehlo(frozen(model), (correlated(4),), dynamic_shapes=(ROWS,)))
        .report()
        .ops
    )
    assert gain(model, "dynamic_int4", correlated(1500), correlated(30)) < 0.5


def test_a_branch_that_no_sample_takes_keeps_int8():
    model, x = frozen(Branches()), correlated(40)
    program = export_to_stablehlo(model, (x,), dynamic_shapes=(ROWS,))
    file = to_tflite(program, quantize="dynamic_int4", samples=[correlated(900)])
    assert weight_types(file) == {"long": "INT4", "short": "INT8"}
    nearest = to_tflite(program, quantize="dynamic_int4")
    assert relative_error(file(x), model(x)) < 0.5 * relative_error(nearest(x), model(x))


def language_model(*, is_tied):
    layers = {"embedding": nn.Embedding(512, 128), "first": nn.Linear(128, 128), "relu": nn.ReLU()}
    layers |= {"second": nn.Linear(128, 128), "head": nn.Linear(128, 512, bias=False)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    if is_tied:
        model.head.weight = model.embedding.weight
    return export_to_stablehlo(frozen(model), (torch.arange(4),), dynamic_shapes=(ROWS,))


@pytest.mark.parametrize("mode", INT4_MODES)
def test_the_embedding_and_the_head_keep_int8(mode):
    file = to_tflite(
        language_model(is_tied=False), quantize=mode, samples=[torch.arange(512)], keep_float="first"
    )
    assert weight_types(file) == {"embedding": "INT8", "first": "FLOAT32", "second": "INT4", "head": "INT8"}


def test_signatures_with_other_samples_share_their_weights():
    program, ids = language_model(is_tied=True), torch.arange(512)
    alone = to_tflite(program, quantize="dynamic_int4", samples=[ids])
    programs = {"many": program, "one": program.refine(ids[:1])}
    both = to_tflite(programs, quantize="dynamic_int4", samples={"many": [ids], "one": [ids[:1], ids[7:8]]})
    sizes = [to_tflite(each, quantize="dynamic_int8").file.size for each in (program, programs)]
    assert both.file.size - alone.file.size < sizes[1] - sizes[0] + 1000
    assert alone.file.size < 2 * 512 * 128  # the head is the embedding
    torch.testing.assert_close(both["one"](ids[3:4]), both["many"](ids[3:4]))


def test_dead_inputs_zero_weights_and_nan_in_a_sample():
    model, sample = frozen(nn.Linear(64, 8)), correlated(300)
    model.weight[0], sample[:, :40], sample[5] = 0, 0, torch.nan
    program = export_to_stablehlo(model, (correlated(4),), dynamic_shapes=(ROWS,))
    for mode in INT4_MODES:
        file = to_tflite(program, quantize=mode, samples=[sample[6:], sample[:6]])
        assert relative_error(file(x := correlated(20)), model(x)) < 0.2


def test_rows_of_an_odd_length_keep_int8():
    model = frozen(nn.Sequential(nn.Linear(33, 34), nn.ReLU(), nn.Linear(34, 7)))
    file = to_tflite(
        export_to_stablehlo(model, (x := torch.randn(5, 33),)), quantize="dynamic_int4_per_channel"
    )
    assert weight_types(file) == {"0": "INT8", "2": "INT4"}
    assert relative_error(file(x), model(x)) < 0.15


def test_a_small_layer_keeps_int8():
    model = frozen(
        nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 256), nn.Linear(256, 256), nn.Linear(256, 64))
    )
    file = to_tflite(
        export_to_stablehlo(model, (x := correlated(9, 32),)), quantize="dynamic_int4", samples=[x]
    )
    assert weight_types(file) == {"0": "INT8", "1": "INT4", "2": "INT4", "3": "INT8"}


@pytest.mark.parametrize(("lowest", "stored_as"), [(-7, "INT4"), (-8, "INT8")])
def test_trained_levels_stay_as_they_are(lowest, stored_as, tmp_path):
    class Trained(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randint(lowest, 8, (16, 64), dtype=torch.int8))

        def forward(self, x):
            return nn.functional.linear(x, self.weight * torch.linspace(0.1, 0.2, 16)[:, None])

    model, x = Trained().eval(), correlated(20)
    file = to_tflite(export_to_stablehlo(model, (x,)), quantize="dynamic_int4_per_channel", samples=[x])
    assert list(weight_types(file).values()) == [stored_as]
    file.save(path := tmp_path / "model.tflite")
    for runtime in bare_litert.RUNTIMES.values():
        assert relative_error(*runtime(path)([x.numpy()]), model(x)) < 0.02


def test_the_last_layers_of_a_deep_model_keep_int8():
    model = frozen(nn.Sequential(*(nn.Linear(32, 32) for _ in range(34))))
    file = to_tflite(
        export_to_stablehlo(model, (x := correlated(9, 32),)), quantize="dynamic_int4", samples=[x]
    )
    assert [name for name, kind in weight_types(file).items() if kind == "INT8"] == ["32", "33"]
