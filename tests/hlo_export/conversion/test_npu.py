"""Buckets of the target "integer"."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from hlo_export.conversion import targets
from tests.harness.integer_cases import relative_error
from tests.harness.npu_cases import EXACT, PARTLY_ON_CPU, WITH_MEANS, converted, points, with_junk

CASES = EXACT | WITH_MEANS | PARTLY_ON_CPU


def _on_builtin_kernels(edge, key, feed):
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=edge.file.contents()[:], experimental_op_resolver_type=kernels)
    return interpreter.get_signature_runner(key)(**feed)["output"]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", CASES)
def test_padding_changes_no_integer(name, monkeypatch):
    torch.manual_seed(0)
    case = CASES[name]()
    edge = converted(case)
    monkeypatch.setitem(targets.TARGETS, "integer", replace(targets.INTEGER, pad_quantized=None))
    unpadded = converted(case)
    for dims in points(case):
        inputs = case.inputs_at(dims)
        wanted = _on_builtin_kernels(unpadded, "serving_default", unpadded.feed(inputs))
        got, again = (_on_builtin_kernels(edge, *with_junk(edge, inputs, seed)) for seed in (0, 1))
        assert np.array_equal(got, again)
        gaps = np.abs(got[tuple(map(slice, wanted.shape))].astype(int) - wanted)
        assert gaps.max() <= (name in WITH_MEANS)
        assert relative_error(edge(*inputs), case.module(*inputs)) < 0.2
