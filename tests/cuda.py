"""`Program` and torch.compile on a real GPU, against eager. Usage: python -m tests.cuda [PATTERN] [DEVICE]

It needs CUDA builds of torch and JAX, so pytest does not collect it. PATTERN picks checks by name.
"""

import copy
import functools
import importlib
import multiprocessing
import os
import re
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

import hlo_export
from hlo_export.compile.backend import stablehlo
from tests.harness import Function, assert_matches
from tests.harness.compiling import results_and_gradients

PATTERN = sys.argv[1] if len(sys.argv) > 1 else ""
DEVICE = torch.device(sys.argv[2] if len(sys.argv) > 2 else "cuda")
SHAPES = ({0: Dim("batch", min=1, max=6), 2: Dim("rows", min=4, max=12)},)
LOOSE = {"rtol": 1e-3, "atol": 1e-4}
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def moved(values, device=DEVICE):
    return tree_map_only(torch.Tensor, lambda x: x.detach().to(device), values)


def assert_on_device(got, wanted, **tolerances):
    assert {x.device.type for x in tree_leaves(got) if torch.is_tensor(x)} <= {DEVICE.type}
    assert_matches(moved(got, "cpu"), moved(wanted, "cpu"), **tolerances)


def compiled(function, **settings):
    torch.compiler.reset()
    return torch.compile(function, backend=stablehlo, options={"fallback": False}, **settings)


def net():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Linear(2, 5)
    return nn.Sequential(*layers).eval()


def images(batch=2, rows=6):
    return torch.randn(batch, 3, rows, 6, device=DEVICE)


def exported(function, *args):
    return hlo_export.export_to_stablehlo(Function(function), moved(args, "cpu"))


@check
def a_model_on_the_device_exports_verifies_and_runs_in_each_form():
    model = net().to(DEVICE)
    for dynamism in ("polymorphic", "padded", "bounded"):
        options = {"dynamic_shapes": SHAPES, "dynamism": dynamism, "verify": dynamism == "polymorphic"}
        program = hlo_export.export_to_stablehlo(model, (images(),), **options)
        for x in (images(1, 4), images(6, 12), images(3, 7).contiguous(memory_format=torch.channels_last)):
            assert_on_device(program(x), model(x))
            assert_matches(program(x.cpu()), model(x).cpu())


@check
def a_model_with_attention_or_recurrence_exports_from_the_device():
    shapes = ({1: Dim("tokens", min=1, max=20)},)
    for model in (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.LSTM(16, 8, batch_first=True)):
        model, x = model.eval().to(DEVICE), torch.randn(2, 9, 16, device=DEVICE)
        program = hlo_export.export_to_stablehlo(model, (x[:, :4],), dynamic_shapes=shapes)
        assert_on_device(program(x), model(x), **LOOSE)


@check
def state_follows_the_inputs():
    model = nn.BatchNorm2d(3)
    program = hlo_export.export_to_stablehlo(model, (images().cpu(),), dynamic_shapes=SHAPES)
    for x in (images(), images(3).cpu(), images(4)):
        assert_matches(program(x).cpu(), model(x.cpu()))
    assert_matches(program.state["running_mean"], model.running_mean)


@check
def inputs_are_changed_in_place_and_results_share_no_memory():
    x = torch.ones(64, device=DEVICE)
    program = exported(lambda x: (x.add_(1) * 2, torch.ones(3)), x)
    for result in program(x):
        result.zero_()
    assert_on_device((*program(x), x), (torch.full((64,), 6.0), torch.ones(3), torch.full((64,), 3.0)))


@check
def an_input_that_changes_may_not_overlap_another():
    x = torch.ones(8, device=DEVICE)
    program = exported(lambda a, b: a.add_(1) + b, torch.ones(4), torch.ones(4))
    assert_on_device(program(x[::2], x[1::2]), torch.full((4,), 3.0))
    with pytest.raises(hlo_export.ShapeError, match="shares memory"):
        program(x[:4], x[3:7])


@check
def views_empty_tensors_and_every_dtype_cross():
    for (
        name
    ) in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128".split():
        whole = (torch.rand(4, 6, device=DEVICE) * 3).to(getattr(torch, name))
        for x in (whole.T, whole[1:], whole[:0], whole[1, 1], whole[:1].expand(3, 6), whole.conj()):
            assert_on_device(exported(lambda x: torch.stack([x, x]), x)(x), torch.stack([x, x]))


@check
def sizes_from_values_and_failed_checks():
    x, ids = torch.randn(9, device=DEVICE), torch.tensor([1, 8], device=DEVICE)
    assert_on_device(exported(lambda x: x[x > 0], x)(x), x[x > 0])
    with pytest.raises(hlo_export.InputError):
        exported(lambda x, ids: x[ids], x, ids)(x, ids + 1)


@check
def work_that_is_still_queued_is_waited_for():
    large = torch.randn(*[4096 if DEVICE.type == "cuda" else 64] * 2, device=DEVICE)
    runs = exported(lambda x: x + 1, large), compiled(lambda x: x + 1)
    for stream in (None, torch.cuda.Stream() if DEVICE.type == "cuda" else None):
        with torch.cuda.stream(stream):
            for run in runs * 4:
                x = functools.reduce(lambda y, _: (y @ y.T).tanh(), range(6), torch.randn_like(large))
                assert torch.equal(run(x), x + 1)


@check
def products_keep_full_precision():
    a, b = torch.randn(2, 256, 256, device=DEVICE)
    for run in (exported(torch.mm, a, b), compiled(torch.mm)):
        assert_on_device(run(a, b), (a.double() @ b.double()).float(), atol=2e-4)


@check
def pytorch_keeps_most_of_the_memory():
    x = torch.ones(3, device=DEVICE)
    exported(torch.sin, x)(x)
    stats = jax.local_devices()[0].memory_stats() or {}
    assert stats.get("pool_bytes", 0) < 2**32, stats


@check
def arrays_of_jax_stay_arrays():
    x = torch.randn(5)
    result = exported(torch.sin, x)(jax.device_put(x.numpy()))
    assert result.devices() == {jax.devices()[0]}
    assert_on_device(torch.from_dlpack(result), x.sin())


@check
def torch_compile_trains():
    attention = nn.TransformerEncoderLayer(6, 2, 16, dropout=0, batch_first=True)
    wide = nn.Sequential(nn.Linear(6, 64), nn.TransformerEncoderLayer(64, 2, 16, dropout=0, batch_first=True))
    for model in (net(), nn.Sequential(nn.Flatten(1, 2), attention), nn.Sequential(nn.Flatten(1, 2), wide)):
        twin = copy.deepcopy(model := model.train().to(DEVICE))
        run = compiled(twin, dynamic=True)
        for x in (images(), images(3, 9), images().contiguous(memory_format=torch.channels_last)):
            got = results_and_gradients(run, [x], twin.parameters())
            assert_on_device(got, results_and_gradients(model, [x], model.parameters()), **LOOSE)
        assert_on_device(list(twin.buffers()), list(model.buffers()))


@check
def torch_compile_takes_attention_in_half_precision():
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = torch.randn(2, 2, 16, 32, device=DEVICE, dtype=torch.bfloat16)
    got, wanted = (results_and_gradients(run, [x]) for run in (compiled(attend), attend))
    assert_on_device(got, wanted, rtol=0.05, atol=0.1)


@check
def torch_compile_sees_new_weights_and_follows_the_seed():
    model, x = nn.Linear(6, 6).to(DEVICE), images()
    run = compiled(model)
    for _ in range(2):
        assert_on_device(run(x), model(x))
        model.weight.data.mul_(2)
    drop, draws = compiled(nn.Dropout(0.5)), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(drop(x))
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])


def rule(case):
    with torch.no_grad():
        wanted = case.module(*case.inputs_at("untraced"))
    got = case.export()(*moved(case.inputs_at("untraced")))
    assert_matches(moved(got, "cpu"), wanted, **case.tolerances)


for path in sorted((Path(__file__).parent / "lowering/aten").glob("test_*.py")):
    cases = getattr(importlib.import_module(f"tests.lowering.aten.{path.stem}"), "CASES", {})
    CHECKS.update({f"rule.{path.stem}.{name}": functools.partial(rule, case) for name, case in cases.items()})


def failure_of(name):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # so that eager is an exact oracle
    try:
        CHECKS[name]()
    except (Exception, pytest.fail.Exception):
        return f"FAILED {name}\n{traceback.format_exc()}"
    return None


if __name__ == "__main__":
    names, failed = [name for name in CHECKS if re.search(PATTERN, name)], 0
    with ProcessPoolExecutor(max(os.cpu_count() // 2, 1), multiprocessing.get_context("spawn")) as pool:
        for failure in filter(None, pool.map(failure_of, names)):
            print(failure, flush=True)
            failed += 1
    print(
        f"{len(names) - failed} of {len(names)} passed with torch {torch.__version__}, jax {jax.__version__}"
    )
    sys.exit(failed > 0)
