"""Python's tests on sizes, counts and values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from hlo_export import CaptureError, SizeLimitWarning
from tests.harness import TARGETS, Case, check, check_every_size, f32, i64

N, M = Dim("n", min=1, max=7), Dim("m", min=1, max=3)


def padded_to_four(x):
    if len(x) % 4:
        x = F.pad(x, (0, 0, 0, 4 - len(x) % 4))
    return x.view(-1, 4, 2).sum(1)


def halved(x):
    while len(x) > 2:
        x = x[::2] + 1
    return x


def best_or_zeros(x):
    kept = x[x[:, 0] > 0.5]
    if kept.numel() == 0:
        return x.new_zeros(2)
    return kept.amax(0)


def written_through_a_reshape(x):
    y = x.clone().t()
    y.reshape(-1).add_(1)  # a view only if one axis has one element
    return y


def guarded_assertion(x):
    if len(x) > 3:
        assert len(x) >= 2
        return x[3] * 2
    return x[0]


def four_best(x):
    return torch.cond(x.shape[0] >= 4, lambda x: x.topk(4).values.sum(), lambda x: x.sum(), (x,))


CASES = {
    "shortcut-at-one": Case(lambda x: x - x.mean(0) if len(x) > 1 else x, f32(N, 2)),
    "empty": Case(lambda x: x.sum() + 1 if len(x) == 0 else x.sum(), f32(Dim("n", max=3))),
    "pad": Case(padded_to_four, f32(N, 2)),
    "other-shapes": Case(lambda x: x[:-3] if len(x) > 3 else x.repeat(2, 1), f32(N, 2)),
    "two-dims": Case(lambda x: x.sum(0) if x.shape[0] < x.shape[1] else x.sum(1), f32(N, M)),
    "only-the-shape-is-read": Case(lambda x: x / x[-5:].shape[0], f32(N, 2)),
    "while": Case(halved, f32(N, 2)),
    "split": Case(lambda x: torch.cat([part.softmax(0) for part in x.split(3)]), f32(N)),
    "chunk": Case(lambda x: sum(part.mean() for part in x.chunk(3)), f32(N)),
    "range": Case(lambda x: sum(x[i] * i for i in range(len(x))), f32(N, 2)),
    "count": Case(best_or_zeros, f32(N, 2)),
    "value": Case(lambda x: x if x.sum() > 0 else -x, f32(N)),
    "aliasing": Case(written_through_a_reshape, f32(M, Dim("k", min=1, max=2))),
    "assertion": Case(guarded_assertion, f32(N, 2)),
    "cond": Case(four_best, f32(N)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_every_size_matches_eager(case, target):
    check_every_size(case, target)


def ops_of(program, name):
    return [op for op in program.polymorphic.main.walk() if op.name == name]


def test_a_pad_by_nothing_leaves_no_branch():
    assert not ops_of(Case(lambda x: F.pad(x, (0, -len(x) % 4)) if len(x) % 4 else x, f32(N)).export(), "if")


def test_a_size_that_a_branch_rounds_up_stays_short():
    assert "-> (output: float32[(n + 3) // 4, 2])" in str(CASES["pad"].export())


def test_a_test_in_front_of_a_backbone_does_not_double_it():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Sequential(*(nn.Conv1d(2, 2, 3, padding=1) for _ in range(5)))

        def forward(self, x):
            return self.backbone(F.avg_pool1d(x, 2) if x.shape[2] > 4 else x.tanh())

    case = Case(Net(), f32(1, 2, N))
    program = check_every_size(case)
    assert (len(ops_of(program, "convolution")), len(ops_of(program, "if"))) == (5, 1)
    assert len(program.polymorphic.weights) == 10


def test_a_test_in_each_layer_is_one_test():
    def layers(x):
        for _ in range(12):
            x = x.flip(0) if len(x) % 2 else x.cumsum(0) / 2
        return x

    assert len(check_every_size(Case(layers, f32(N))).signature.coverage.paths) == 2


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(2, 3), nn.ModuleList(nn.Linear(2, 2) for _ in range(3))

    def forward(self, x):
        chosen, total = self.router(x).argmax(1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == number)
            if rows.numel() == 0:
                continue
            total.index_add_(0, rows, expert(x[rows]))
        return total


@pytest.mark.sampled
@pytest.mark.parametrize("target", TARGETS)
def test_idle_experts_are_skipped_without_a_branch(target):
    case = Case(Experts(), f32(N, 2))
    check_every_size(case, target)
    assert len(ops_of(program := case.export(), "dot_general")) == 4 and not ops_of(program, "if")


def test_the_longest_length_may_crop_a_batch():
    check(Case(lambda x, lengths: x[:, : int(lengths.max())], f32(M, N), i64(M, low=0, high=N)))


def test_too_many_paths_are_refused_with_the_line():
    def each_row(x):
        return torch.block_diag(*(row[None] for row in x))

    with pytest.raises(CaptureError, match=r"(?s)test_branches\.py.*for row in x"):
        Case(each_row, f32(Dim("n", min=1, max=5000), 2)).export()


def test_a_side_that_cannot_be_converted_is_a_limit():
    case = Case(lambda x: x if len(x) % 4 != 1 else torch.from_numpy(x.numpy()), f32(Dim("n", min=2, max=7)))
    with pytest.warns(SizeLimitWarning, match=r"(?s)not n=5.*test_branches\.py.*NumPy"):
        check(case, places=[{"n": 4}, {"n": 6}])


def test_a_split_after_a_test_on_values_serves_each_count_of_parts():
    def function(x):
        x = x + 1 if (x > 0).any() else x
        return torch.cat([part.softmax(0) for part in x.split(3)])

    check_every_size(Case(function, f32(Dim("n", min=1, max=7))), "tflite")


@pytest.mark.parametrize("sign", [1, -1])
def test_a_mask_that_repeats_a_tested_flag_has_a_known_count(sign):
    def function(x):
        done, finished = (x.sum() > 0)[None], []
        if done.any():
            finished += list(x[done.repeat_interleave(2)])
            x = x[~done.repeat_interleave(2)]
        if not done.all():
            finished += list(-x[torch.ones(2, dtype=torch.bool)])
        return torch.stack(finished) + len(x)  # which would fail on a path that took neither side

    check(Case(function, f32(2, N, make=lambda shape: sign * torch.rand(shape))))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_sequences_to_the_longest_needs_no_branch(side):
    def function(x, y):
        return nn.utils.rnn.pad_sequence([x, y, x[x[:, 0] > 0]], side == "left", -1.5, side)

    case = Case(function, f32(N, 2), f32(M, 2))
    assert all(op.name != "if" for op in case.export().polymorphic.main.ops)
    for target in TARGETS:
        check(case, target)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_search_of_a_mask_stays_on_the_side_that_counts_it(sign):
    def function(x):
        found = x > 0
        return x[found] if x.sum() < 0 else x[:0]

    values = torch.tensor([1.0, 9 * sign, -1, 1, -1, 1, -1])
    check(Case(function, f32(Dim("n", min=2, max=7), make=lambda shape: values[: shape[0]])), "tflite")


@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
def test_windows_that_are_padded_only_if_need_be_take_no_branch():
    def centred_windows(x):
        _, rows, columns = x.shape
        if rows % 7 or columns % 7:
            x = torch.nn.functional.pad(x, (0, -columns % 7, 0, -rows % 7))
        _, height, width = x.shape
        windows = x.view(-1, height // 7, 7, width // 7, 7).transpose(2, 3).reshape(-1, 49)
        windows = windows - windows.mean(1, keepdim=True)
        batch = int(len(windows) / (height * width / 7 / 7))
        y = windows.view(batch, height // 7, width // 7, 7, 7).transpose(2, 3).reshape(batch, height, width)
        return y[:, :rows, :columns]

    case = Case(centred_windows, f32(*(Dim(name, min=1, max=512) for name in "nhw")))
    check(case, "tflite", [{"n": 2, "h": 14, "w": 7}, {"n": 1, "h": 14, "w": 512}, {"n": 3, "h": 1, "w": 7}])
    assert not {"if", "bind_size"} & {op.name for op in case.export().polymorphic.main.walk()}
