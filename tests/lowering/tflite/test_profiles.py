"""The converter takes what it knows of a consumer from the profile alone."""

import dataclasses

import pytest
import torch

from hlo_export import LoweringError
from hlo_export.conversion import targets
from hlo_export.conversion.options import ConversionOptions
from hlo_export.conversion.pipeline import convert
from lowering.tflite.profiles import CPU
from tests.harness import BATCH, SEQ, Case, assert_matches, f32
from tests.harness.tables import MAYBE_EMPTY


def ops_of(case, **changes):
    target = dataclasses.replace(targets.CPU, profile=dataclasses.replace(CPU, **changes))
    model = convert({"main": case.export()}, ConversionOptions(), target)
    assert_matches(model(*case.inputs_at("max")), case.module(*case.inputs_at("max")))
    return model.report().ops


def test_an_op_without_a_kernel_is_refused_with_its_line():
    kernels = {code: kernel for code, kernel in CPU.kernels.items() if code != "TANH"}
    with pytest.raises(LoweringError, match=r"(?s)aten.tanh.*no TANH kernel.*test_profiles.py"):
        ops_of(Case(lambda x: x.tanh(), f32(BATCH)), kernels=kernels)


@pytest.mark.parametrize(
    ("flag", "case", "code"),
    [
        ("has_checks", Case(torch.tanh, f32(BATCH)), "REDUCE_ANY"),
        ("skips_copies", Case(lambda x: torch.cat([x, x], 1), f32(BATCH, SEQ)), "FILL"),
        ("fails_on_empty", Case(lambda x: x.transpose(1, 2), f32(MAYBE_EMPTY, 2, 3)), "PAD"),
    ],
)
def test_a_profile_leaves_out_what_its_consumer_does_not_need(flag, case, code):
    assert ops_of(case).get(code, 0) > ops_of(case, **{flag: False}).get(code, 0)
