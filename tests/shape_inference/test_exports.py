"""Exports whose sizes take a solver: too many to try, with few that matter."""

import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import hlo_export
from hlo_export import ShapeError, SizeLimitWarning
from tests.harness import Case, assert_matches, f32, runnable

A, B = Dim("a", min=1, max=4096), Dim("b", min=1, max=4096)
RARE = torch.ones(3001), torch.ones(2003)
USUAL = torch.ones(3000), torch.ones(2003)


def rarely_doubled(x, y):
    return x * 2 if len(x) * len(y) == 3001 * 2003 else x + y[0] / 2


def rarely_of_another_rank(x, y):
    return x[0] if len(x) * len(y) == 3001 * 2003 else x + y[0]


def test_a_branch_for_two_sizes_among_millions_is_served():
    program = Case(rarely_doubled, f32(A), f32(B)).export()
    for inputs in (RARE, USUAL):
        assert_matches(program(*inputs), rarely_doubled(*inputs))


def test_a_limit_names_such_a_size():
    with pytest.warns(SizeLimitWarning, match="so not (a=3001 b=2003|a=2003 b=3001)"):
        Case(rarely_of_another_rank, f32(A), f32(B)).export()


def test_both_sides_of_an_undecided_test_are_traced(solver_gives_up):
    program = Case(rarely_doubled, f32(A), f32(B)).export()
    for inputs in (RARE, USUAL):
        assert_matches(program(*inputs), rarely_doubled(*inputs))


def test_an_undecided_limit_is_told_and_checked(solver_gives_up):
    with pytest.warns(SizeLimitWarning, match="the solver could not tell"):
        program = Case(rarely_of_another_rank, f32(A), f32(B)).export()
    assert_matches(program(*USUAL), rarely_of_another_rank(*USUAL))
    with pytest.raises(ShapeError):
        program(*RARE)


def test_a_loop_over_a_size_without_a_max_ends():
    def scaled_by_digits(x):
        size, digits = len(x), 1
        while size >= 100:
            size //= 100
            digits += 2
        return x * digits

    program = Case(scaled_by_digits, f32(Dim("n", min=1))).export()
    assert not program.signature.limits
    for x in map(torch.ones, (99, 100, 10**6)):
        assert_matches(program(x), scaled_by_digits(x))


@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
def test_a_selection_is_split_by_a_count_for_each_row(target):
    def centred(x):
        is_kept = x > 0
        return torch.cat([part - part.sum() for part in x[is_kept].split(is_kept.sum(1).tolist())])

    run = runnable(Case(centred, f32(Dim("batch", min=1, max=5), 3)), target)
    for batch in range(1, 6):
        x = torch.randn(batch, 3)
        assert_matches(run(x), centred(x))


def test_an_export_repeats_whatever_was_asked_before(request):
    case = Case(rarely_doubled, f32(A), f32(B))
    exports = []
    for is_fresh in (False, False, True):
        if is_fresh:
            request.getfixturevalue("fresh_answers")
        exports.append(case.export().bytecode())
    assert len(set(exports)) == 1


def test_running_a_file_does_not_import_z3(tmp_path):
    def rows(x, y):
        assert len(x) * len(y) != 3001 * 2003
        return x[x > y[0]]

    with pytest.warns(SizeLimitWarning):
        hlo_export.to_tflite(Case(rows, f32(A), f32(Dim("b", min=1))).export()).save(tmp_path / "rows.tflite")
    code = """
import sys
sys.modules["z3"] = None
import numpy as np, hlo_export
model = hlo_export.TFLiteModel.load(sys.argv[1])
print(model.run(np.arange(9, dtype=np.float32), np.full(2, 6, np.float32))[0], model.report())
"""
    assert "[7. 8.]" in subprocess.check_output(
        [sys.executable, "-c", code, tmp_path / "rows.tflite"], text=True
    )
