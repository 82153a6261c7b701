"""Strides, offsets, `as_strided` and addresses, of views at dynamic sizes."""

import random

import pytest
import torch
from torch.export import Dim

import hlo_export
from tests.harness import BATCH, Case, check, check_every_size, f32

pytestmark = pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
LENGTH, BLOCKS = Dim("length", min=6, max=2000), Dim("blocks", min=1, max=500)


def frames(x):
    x = (x * 2).transpose(0, 1)
    across, down, along = x.stride()
    return x.as_strided((*x.shape[:2], (x.shape[2] - 6) // 4 + 1, 6), (across, down, 4 * along, along)) + 1


def overlapping_blocks(x):
    x = x.transpose(0, 1)
    blocks = x.view(len(x), x.shape[1] // 4, 4, 3)
    rows, block, step, last = blocks.stride()
    return blocks.as_strided((len(x), 2 * blocks.shape[1] - 1, 4, 3), (rows, block // 2, step, last)) * 1


def written_through(x):
    x = x * 2
    x[1, 2:].as_strided((2, 2), (x.shape[1] // 3, 1)).zero_()
    return x


def layouts(x):
    views = x[1:, ::2], x.T[2], x[1].contiguous(), x[None].expand(3, -1, -1), x.unfold(1, 3, 2), x.diagonal(1)
    views += x.chunk(2, 1)[1], x.T.reshape(-1), (x.T * 2)[1:], x[:, -3:].unsqueeze(1)
    return torch.tensor([n for view in views for n in (*view.stride(), view.storage_offset())])


def addresses(x, y):
    pairs = [(x, x), (x, y), (x, x.view(-1)), (x, x[0]), (x, x[-1]), (x, x + 1), (x, x.T.reshape(-1))]
    same = [a.data_ptr() == b.data_ptr() for a, b in pairs]
    same += [a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr() for a, b in pairs]
    return x.sum() + torch.tensor(same)


def random_views(seed):
    """Return a function that takes a few views, and gives the strides and the offset of each."""
    changes = [
        lambda x: x.transpose(0, -1),
        lambda x: x[..., -1:],
        lambda x: x[::2],
        lambda x: x.unsqueeze(1),
        lambda x: x.reshape(-1, x.shape[-1]),
        lambda x: x.flatten(-2).unsqueeze(0),
        lambda x: x.reshape(len(x), 1, -1),
        lambda x: x[None, -1].expand(2, *x.shape[1:]),
        lambda x: x.narrow(0, 0, 1),
        lambda x: x.contiguous(),
    ]
    picked = random.Random(seed).sample(changes, 4)

    def describe(x):
        numbers = []
        for change in picked:
            x = change(x)
            numbers += [*x.stride(), x.storage_offset()]
        return torch.tensor(numbers)

    return describe


@pytest.mark.sampled(one_in=12)
@pytest.mark.parametrize("seed", range(24))
def test_strides_are_pytorchs_at_every_size(seed):
    check_every_size(
        Case(random_views(seed), f32(2, Dim("n", min=1, max=3), Dim("m", min=2, max=4))), "tflite"
    )


CASES = {
    "frames": Case(frames, f32(BATCH, 3, LENGTH)),
    "overlapping_blocks": Case(overlapping_blocks, f32(4 * BLOCKS, 2, 3)),
    "second_row": Case(lambda x: x[1].as_strided(((x.shape[1] - 6) // 3 + 1, 6), (3, 1)) * 1, f32(2, LENGTH)),
    "beyond_the_view": Case(lambda x: x[0, :2].as_strided((x.shape[1],), (2,)) * 1, f32(2, LENGTH)),
    "own_offset": Case(lambda x: torch.as_strided(x[1], (3,), (2,), 1) * 1, f32(2, LENGTH)),
    "other_layout": Case(lambda x: (x.T * 2).as_strided((x.numel(),), (1,)) + 1, f32(3, LENGTH)),
    "copied_by_reshape": Case(lambda x: x.T.reshape(-1)[1:].as_strided((4,), (1,)) * 1, f32(BATCH, LENGTH)),
    "written_through": Case(written_through, f32(3, LENGTH)),
    "layouts": Case(layouts, f32(3, LENGTH)),
    "addresses": Case(addresses, f32(BATCH, 3), f32(BATCH, 3)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    check(CASES[name], "tflite")


def test_an_address_is_no_key():
    with pytest.raises(hlo_export.CaptureError, match="asks about a tensor's memory"):
        Case(lambda x: x * len({x.data_ptr(), x[1].data_ptr()}), f32(2)).export()
