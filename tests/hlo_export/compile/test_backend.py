"""torch.compile(backend="stablehlo") against eager PyTorch, in inference."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hlo_export
from hlo_export.compile import piece
from hlo_export.runtime.xla.devices import Device
from tests.harness import OLD_TORCH, assert_matches
from tests.harness.compiling import compiled


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Counts lowerings and XLA compilations."""
    counts = {"lower": 0, "compile": 0}

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            counts[name] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count(piece, "lower")
    count(Device, "compile")
    return counts


@pytest.mark.slow
def test_needs_no_import():
    script = (
        "import torch; print(torch.compile(lambda x: x * 2, backend='stablehlo')(torch.ones(2)).tolist())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[2.0, 2.0]"


@pytest.mark.xfail(OLD_TORCH, reason="on torch 2.9 this model is lowered again for each size")
def test_one_lowering_serves_every_size(calls):
    model = nn.Sequential(nn.Conv2d(3, 6, 3, stride=2), nn.MaxPool2d(3, stride=2), nn.Flatten(2))
    ours = compiled(model, dynamic=True)
    for shape in [(2, 3, 20, 24), (4, 3, 17, 31), (2, 3, 20, 24), (5, 3, 40, 13)]:
        assert_matches(ours(x := torch.randn(shape)), model(x))
    assert calls == {"lower": 1, "compile": 3}


def test_a_number_that_shapes_nothing_needs_no_new_compilation(calls):
    def function(x, step):
        return x * step + (step - 1) // 3

    ours, x = compiled(function, dynamic=True), torch.randn(4)
    for step in (5, 6, 1000):
        assert_matches(ours(x, step), function(x, step))
    assert calls == {"lower": 1, "compile": 1}


def test_an_op_that_needs_a_fixed_size_is_lowered_for_each():
    def function(x):
        return F.conv1d(x[None, None], torch.ones(1, 1, 2), stride=x.shape[0] // 3), x.shape[0] * 2

    ours = compiled(function, dynamic=True)
    for size in (9, 16):
        assert_matches(ours(x := torch.randn(size)), function(x))


def test_sees_every_kind_of_update_to_the_weights():
    model = nn.Sequential(nn.Conv2d(3, 40, 3), nn.BatchNorm2d(40)).eval()
    ours, x, weight = compiled(model), torch.randn(1, 3, 6, 6), model[0].weight
    array = weight.detach().numpy()
    updates = [
        lambda: None,
        lambda: weight.mul_(2),
        lambda: weight.data.add_(0.5),
        lambda: array.fill(0.25),
        lambda: model[1].running_var.data.mul_(3),
        lambda: setattr(weight, "data", torch.randn_like(weight)),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn_like(weight))),
    ]
    for update in updates:
        update()
        assert_matches(ours(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_reads_weights_at_any_address(dtype):
    """A checkpoint that is mapped into memory puts them anywhere."""
    model = nn.Embedding(9, 5, dtype=dtype)
    ours, ids, memory = compiled(model), torch.tensor([0, 8, 3]), bytearray(512)
    for offset in range(0, 72, 11):
        model.weight.data = torch.frombuffer(memory, dtype=dtype, count=45, offset=offset).view(9, 5)
        for _ in range(2):
            memory[offset : offset + model.weight.nbytes] = (
                torch.randn(45).to(dtype).view(torch.uint8).numpy().data
            )
            assert torch.equal(ours(ids), model(ids))


@pytest.mark.parametrize("offset", [4, 29])
@pytest.mark.parametrize("rows", [(1,), (5,), (2, 40)])
def test_multiplies_by_a_large_weight_at_any_address(offset, rows, monkeypatch):
    monkeypatch.setattr("lowering.passes.cpu.realign._MOST_COPIED", 35 * 40 * 4)
    model, x = nn.Linear(40, 100), torch.randn(*rows, 40)
    memory = torch.empty(offset + model.weight.nbytes, dtype=torch.uint8).numpy()
    model.weight.data = torch.frombuffer(memory, dtype=torch.float32, offset=offset).view(100, 40)
    ours = compiled(model, dynamic=True)
    for _ in range(2):
        memory[offset:] = torch.randn(4000).view(torch.uint8).numpy()
        with torch.no_grad():
            assert_matches(ours(x), model(x))


def test_changes_its_inputs_in_place():
    def function(x, part):
        x[:, 1::2] *= 2
        part.add_(1)
        return x.sum(), part[1:], x

    ours, theirs = (torch.arange(12.0).view(3, 4) for _ in range(2))
    wide, other = (torch.arange(24.0).view(4, 6) for _ in range(2))
    results = compiled(function, dynamic=True)(ours, wide[1:, ::2])
    assert_matches((results, ours, wide), (function(theirs, other[1:, ::2]), theirs, other))
    assert results[2] is ours and results[1].data_ptr() == wide[2].data_ptr()


def test_inputs_that_overlap():
    def function(a, b):
        a.mul_(2)
        return a + b

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_matches(compiled(function)(ours[:4], ours[2:]), function(theirs[:4], theirs[2:]))
    assert_matches(ours, theirs)


def test_results_alias_as_in_eager():
    def function(x):
        y = x.exp()
        return y, y[1:].t(), y.clone(), x.view(-1), x.clone(), torch.ones(2)

    def after_writes(run):
        x = torch.arange(6.0).view(2, 3)
        results = run(x)
        for step, y in enumerate(results):
            y.add_(step + 1)
        return x, results, run(x)

    assert_matches(after_writes(compiled(function)), after_writes(function))


def test_results_have_eagers_strides():
    def function(x, y):
        return F.max_pool2d(x, 2).relu(), y * 2, y.sum(0).expand(2, -1)

    inputs = torch.randn(2, 3, 6, 8).contiguous(memory_format=torch.channels_last), torch.randn(4, 5).t()
    got, wanted = compiled(function)(*inputs), function(*inputs)
    assert_matches(got, wanted)
    assert [x.stride() for x in got] == [x.stride() for x in wanted]


def test_keeps_wide_types_and_empty_tensors():
    def function(ids, precise, waves, nothing):
        return ids + 1, precise * 3, waves.conj() * 2, nothing.sum(0), ids > 0

    inputs = (
        torch.tensor([2**40]),
        torch.randn(3).double(),
        torch.randn(2, dtype=torch.cfloat),
        torch.ones(0, 2),
    )
    assert_matches(compiled(function)(*inputs), function(*inputs))


def test_addmm_and_overlapping_adaptive_pools_are_lowered():
    def function(start, x, volume):
        return (
            torch.addmm(start, x, x, beta=0, alpha=2),
            torch.addmm(x, x, x, beta=0.5, alpha=-1),
            F.adaptive_avg_pool3d(volume, (3, 4, 4)),
        )

    inputs = torch.full((3, 3), math.nan), torch.randn(3, 3), torch.randn(2, 5, 7, 9)
    assert_matches(compiled(function)(*inputs), function(*inputs))


def test_sizes_and_numbers_that_depend_on_values():
    def function(x, count):
        chosen = x[x > 0]
        return chosen * count.item(), chosen.shape[0], x * x.max().item(), torch.ones(count.item())

    ours = compiled(function, fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        for x, count in [(torch.randn(7), 3), (-torch.rand(7), 0), (torch.rand(7), 9)]:
            assert_matches(ours(x, torch.tensor(count)), function(x, torch.tensor(count)))


def test_control_flow():
    def function(x):
        doubled = torch.while_loop(lambda y: y.sum() < x.shape[0] * 9, lambda y: (y * 2,), (x.abs() + 1,))[0]
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (doubled,))

    ours = compiled(function, dynamic=True)
    for x in (torch.rand(4), -torch.rand(7)):
        assert_matches(ours(x), function(x))


def test_random_ops_follow_torchs_seed():
    ours = compiled(lambda x: F.dropout(x, 0.25, training=True))
    x = torch.ones(4000)
    torch.manual_seed(5)
    first, second = ours(x), ours(x)
    torch.manual_seed(5)
    assert torch.equal(ours(x), first) and not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.03


def test_refuses_an_index_out_of_range():
    ours = compiled(nn.Embedding(4, 2))
    with pytest.raises(hlo_export.InputError, match="out of range"):
        ours(torch.tensor([4]))


@pytest.mark.xfail(OLD_TORCH, reason="on torch 2.9 a compiled solver does not raise for a bad matrix")
def test_keeps_the_checks_of_linear_algebra():
    ours, matrix = compiled(torch.linalg.inv), torch.randn(3, 3) + 3 * torch.eye(3)
    assert_matches(ours(matrix), matrix.inverse())
    with pytest.raises(hlo_export.InputError):
        ours(torch.zeros(3, 3))


def test_calls_from_several_threads():
    model = nn.Linear(8, 8).requires_grad_(False)
    ours, inputs = compiled(model), list(torch.randn(16, 4, 8).unbind())
    inputs = [x.clone() for x in inputs]
    with torch.enable_grad():
        ours(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(ours, inputs)), list(map(model, inputs)))


@pytest.mark.parametrize(
    "settings", [{"options": {"fallbak": False}}, {"options": {"fallback": 0}}, {"mode": "max-autotune"}]
)
def test_refuses_unknown_settings(settings):
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="ExportError"):
        torch.compile(torch.sin, backend="stablehlo", **settings)(torch.ones(2))


def test_an_empty_result_can_grow_as_an_out_argument():
    empty = compiled(lambda x: x[:0].sin())(torch.ones(3))
    assert torch.arange(3.0, out=empty).tolist() == [0, 1, 2]
