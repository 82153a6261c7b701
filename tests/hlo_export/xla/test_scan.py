"""Models that use torch_xla's `scan`, as every `nn.GRU` does once torch_xla is imported."""

import pytest
import torch
from torch.export import Dim

import hlo_export
from tests.harness import Case, assert_matches, check, f32

torch_xla = pytest.importorskip("torch_xla")
scan = pytest.importorskip("torch_xla.experimental.scan").scan
STEPS = f32(Dim("t", min=1, max=9), 2, 4)


def test_its_gru_converts_to_what_it_computes_on_the_device():
    model, x = torch.nn.GRU(4, 5, num_layers=2).eval(), torch.randn(7, 2, 4)
    got = Case(model, STEPS).export()(x)
    wanted = model.to(torch_xla.device())(x.to(torch_xla.device()))
    assert_matches(got, [each.cpu() for each in wanted])


def test_scan_is_refused_and_a_python_loop_converts():
    def step(total, x):
        return total + x, total * x

    def looped(xs):
        total, ys = torch.zeros(2, 4), []
        for x in xs:
            total, y = step(total, x)
            ys.append(y)
        return total, torch.stack(ys)

    with pytest.raises(hlo_export.CaptureError, match=r"(?s)torch_xla's scan.*test_scan\.py.*Python loop"):
        Case(lambda xs: scan(step, torch.zeros(2, 4), xs), STEPS).export()
    check(Case(looped, STEPS))
