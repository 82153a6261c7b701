"""Export and `verify` leave the model and the process as they were."""

import collections
import contextlib
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from hlo_export import ExportError, export_to_stablehlo
from hlo_export.capture.tracing.frames import is_installed
from tests.harness import BATCH, Case, check, f32, i64


class Frozen(collections.OrderedDict):
    """As the configs of diffusers are."""

    def update(self, *args, **kwargs):
        raise RuntimeError("frozen")


class Untidy(nn.Module):
    def __init__(self, fails):
        super().__init__()
        self.config, self.log, self.fails = Frozen(scale=2), {}, fails
        self.words = nn.Embedding(5, 4, max_norm=0.1)

    def forward(self, ids):
        self.log["last"] = y = self.words(ids) * self.config["scale"] / float(len(ids))
        return y.numpy() if self.fails else y


def process_state():
    code, names = Untidy.forward.__code__, set(Untidy.forward.__globals__)
    flags = torch.compiler.is_exporting(), torch.is_grad_enabled(), torch.backends.mkldnn.enabled
    return code, names, flags, nn.TransformerEncoder.forward, torch.get_rng_state().tolist()


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_left_changed(fails):
    model = Untidy(fails)
    weight, before = model.words.weight.detach().clone(), process_state()
    with pytest.raises(ExportError) if fails else contextlib.nullcontext():
        Case(model, i64(BATCH, high=5)).export(verify=True)
    assert (model.config, model.log) == ({"scale": 2}, {})
    assert torch.equal(model.words.weight, weight) and process_state() == before


def test_two_threads_export_at_once():
    barrier = threading.Barrier(2)
    cases = [Case(lambda x, k=k: x * k if len(x) > k else -x, f32(BATCH)) for k in range(1, 5)]

    def export(case):
        barrier.wait()
        check(case)

    before = process_state()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(export, cases))
    assert process_state() == before


def test_a_value_that_a_dry_run_left_out_is_computed_when_python_reads_it():
    def model(x):
        scores = (x @ x.T).softmax(1)
        total = scores.masked_fill(scores < 0, 0).exp().sum()
        return x[0] * (2 if total > 1000 else 3)

    x = torch.rand(512, 2)
    assert torch.equal(export_to_stablehlo(model, (x,))(x), model(x))


def test_packages_that_import_each_other(tmp_path, monkeypatch):
    package = tmp_path / "circular_nets"
    package.mkdir()
    (package / "__init__.py").write_text("import circular_nets.settings")
    source = "import circular_nets\nSCALE = 2\ndef scaled(x): return x * circular_nets.settings.SCALE"
    (package / "settings.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    function = importlib.import_module("circular_nets.settings").scaled
    assert export_to_stablehlo(function, (torch.ones(1),))(torch.ones(1)).item() == 2


def test_an_installers_record_tells_a_library_from_the_users_code(tmp_path, monkeypatch):
    (tmp_path / "layers-1.0.dist-info").mkdir()
    (tmp_path / "layers-1.0.dist-info" / "RECORD").write_text("layers/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert is_installed(str(tmp_path / "layers" / "blocks.py"))
    assert not is_installed(str(tmp_path / "net.py"))
