"""The file as a citizen of LiteRT: resizing, bounds, names, checks and state."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from hlo_export import InputError, ShapeError, TFLiteModel, export_to_stablehlo, to_tflite
from hlo_export.tflite import LateShapeWarning
from tests.harness import bare_litert
from tests.harness.models import BATCH, TOKENS, assert_close, conv_net, decoder, export, image, text


@pytest.fixture(scope="module")
def pool_file(tmp_path_factory):
    height, width = 2 * Dim("height", min=1, max=320), 2 * Dim("width", min=1, max=320)
    program = export(nn.MaxPool2d(2), torch.zeros(1, 1, 320, 320), {2: height, 3: width})
    to_tflite(program.bytecode()).save(path := tmp_path_factory.mktemp("pool") / "pool.tflite")
    return path


def test_the_pool_matches_at_every_even_height_and_width(pool_file):
    run, plane = bare_litert.by_signature(pool_file), torch.randn(1, 1, 640, 640)
    sides = range(2, 641, 2)
    for height, width in [*zip(sides, reversed(sides), strict=True), (2, 2), (640, 640)]:
        x = plane[..., :height, :width].contiguous()
        assert torch.equal(torch.from_numpy(run([x.numpy()])[0]), torch.max_pool2d(x, 2))


@pytest.mark.parametrize("runtime", bare_litert.RUNTIMES)
@pytest.mark.parametrize(
    ("sample", "calls"),
    [
        (conv_net, [image(1, 8, 8), image(4, 40, 40), image(3, 9, 31)]),
        (decoder, [text(1, 2), text(4, 40), text(3, 11)]),
    ],
    ids=["conv net", "decoder"],
)
def test_resizes_in_every_runtime(sample, calls, runtime, tmp_path):
    model, program = sample()
    to_tflite(program).save(path := tmp_path / "model.tflite")
    run = bare_litert.RUNTIMES[runtime](path)
    for inputs in calls:
        outputs = run([x.numpy() for x in inputs])
        assert_close(list(map(torch.from_numpy, outputs)), tree_leaves(model(*inputs)))


@pytest.mark.parametrize("runtime", ["signature", "CompiledModel"])
@pytest.mark.parametrize("shape", [(1, 1, 642, 4), (1, 1, 4, 5), (1, 2, 4, 4), (2, 1, 4, 4)])
def test_the_bare_runtime_refuses_other_sizes_and_then_carries_on(pool_file, runtime, shape):
    run = bare_litert.RUNTIMES[runtime](pool_file)
    with pytest.raises(RuntimeError):
        run([torch.zeros(shape).numpy()])
    x = torch.randn(1, 1, 6, 8)
    assert torch.equal(torch.from_numpy(run([x.numpy()])[0]), torch.max_pool2d(x, 2))


@pytest.mark.parametrize("runtime", ["signature", "CompiledModel"])
def test_a_growing_concatenation_is_copied_whole(runtime, tmp_path):
    """Each step puts the new row where its source lay in the step before, and enlarges the workspace."""

    def fn(x):
        joined = torch.cat([x, x[:1].flip(1)]).flip(1)
        return joined.exp().tanh() + joined.sin()

    to_tflite(export(fn, torch.randn(2, 16), {0: TOKENS})).save(path := tmp_path / "model.tflite")
    run = bare_litert.RUNTIMES[runtime](path)
    for rows in range(2, 41):
        assert_close(torch.from_numpy(run([(x := torch.randn(rows, 16)).numpy()])[0]), fn(x))


def test_the_bare_runtime_refuses_a_size_below_the_range_and_inputs_that_disagree(tmp_path):
    to_tflite(decoder()[1]).save(path := tmp_path / "model.tflite")
    run = bare_litert.by_signature(path)
    for inputs in (text(2, 1), (text(2, 5)[0], text(1, 5)[1])):
        with pytest.raises(RuntimeError):
            run([x.numpy() for x in inputs])


def test_the_bare_runtime_refuses_sizes_that_break_a_guard(tmp_path):
    program = export(lambda x: x[: x.shape[0] // 3 * 3] + x, torch.randn(6), {0: Dim.DYNAMIC(min=3, max=30)})
    to_tflite(program).save(path := tmp_path / "model.tflite")
    run = bare_litert.by_signature(path)
    assert run([torch.ones(9).numpy()])[0].tolist() == [2] * 9
    with pytest.raises(RuntimeError):
        run([torch.ones(10).numpy()])


def test_a_loaded_file_knows_its_dims(pool_file):
    edge = TFLiteModel.load(pool_file, threads=2)
    assert str(edge.signature.sizes.dims["height"]) == "1 <= height <= 320"
    with pytest.raises(ShapeError, match=r"axis 2 is 641, but must be 2\*height with 1 <= height <= 320"):
        edge(torch.zeros(1, 1, 641, 4))
    assert torch.equal(edge((x := torch.randn(1, 1, 2, 640)).numpy()), torch.max_pool2d(x, 2))


def test_the_dims_are_plain_json_in_the_metadata(pool_file):
    model = bare_litert.tables(pool_file)
    entry, _, oldest = model.metadata
    assert oldest.name == b"min_runtime_version" and bytes(
        model.buffers[oldest.buffer].data
    ) == b"2.14.0" + bytes(10)
    (signature,) = json.loads(bytes(model.buffers[entry.buffer].data))["signatures"]
    assert signature["inputs"][0]["shape"] == "1, 1, 2*height, 2*width"
    assert [(dim["min"], dim["max"]) for dim in signature["dims"]] == [(1, 320)] * 2


def test_names_come_from_the_model():
    assert to_tflite(decoder()[1]).input_names == ["ids", "mask"]
    assert to_tflite(conv_net()[1]).output_names == ["features", "logits"]


def test_an_index_out_of_range_fails_with_the_users_line():
    model, program = decoder()
    edge, (ids, mask) = to_tflite(program), text()
    for wrong in (600, -1, 2**32):
        with pytest.raises(InputError, match=r"an index is out of range \(at models\.py:\d+\)"):
            edge(torch.full_like(ids, wrong), mask)
    assert_close(edge(ids, mask), model(ids, mask))


def test_a_late_shape_is_announced_with_its_op():
    program = export(lambda x: x[x > 0] * 2, torch.randn(3), {0: BATCH})
    with pytest.warns(LateShapeWarning, match=r"aten\.index.*test_tflite_model\.py.*CompiledModel"):
        edge = to_tflite(program, fixed_size=False)
    assert "aten.index" in edge.report().late_shape
    assert edge(torch.tensor([1.0, -1, 3, 0])).tolist() == [2, 6]
    assert edge(-torch.ones(4)).tolist() == edge(torch.tensor([-1.0])).tolist() == []


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(40.0))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.total += x.sum(0)
        self.calls += 1
        x.mul_(2)
        return self.total / self.calls


def test_state_persists_resets_and_is_saved_as_it_began(tmp_path):
    edge, eager = to_tflite(export(Accumulator(), torch.randn(2, 40), {0: BATCH})), Accumulator()
    for rows in (1, 4, 3):
        ours = (theirs := torch.randn(rows, 40)).clone()
        assert_close(edge(ours), eager(theirs))
        assert_close(ours, theirs)
    edge.save(path := tmp_path / "model.tflite")
    edge.reset_state()
    for fresh in (edge, TFLiteModel.load(path)):
        assert_close(fresh(torch.ones(2, 40)), Accumulator()(torch.ones(2, 40)))


def test_random_numbers_are_those_of_the_program():
    program = export(
        lambda x: (torch.rand_like(x), torch.randint(1000, x.shape)), torch.ones(2, 50), {0: BATCH}
    )
    edge, x = to_tflite(program), torch.ones(3, 50)
    first, second = edge(x), edge(x)
    assert not torch.equal(first[0], second[0])
    assert_close([first, second], [program(x), program(x)])


def test_an_int_argument_may_be_dynamic():
    class Repeat(nn.Module):
        def forward(self, x, count):
            return x.repeat(count) + count

    program = export_to_stablehlo(Repeat().eval(), (torch.ones(2), 3), dynamic_shapes=(None, Dim.DYNAMIC))
    assert to_tflite(program)(torch.ones(2), 5).tolist() == [6] * 10


def test_threads_may_share_a_model():
    model, program = decoder()
    edge, calls = to_tflite(program), [text(1 + n % 4, 2 + n) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(
            list(pool.map(lambda inputs: edge(*inputs), calls)), [model(*inputs) for inputs in calls]
        )


@pytest.mark.slow
def test_loading_and_running_print_nothing(pool_file):
    script = "import sys, torch, hlo_export; hlo_export.TFLiteModel.load(sys.argv[1])(torch.ones(1, 1, 2, 2))"
    done = subprocess.run([sys.executable, "-c", script, pool_file], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
