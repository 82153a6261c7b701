"""Numbers with too many values for a path each, in places where PyTorch would read them as plain ones."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from hlo_export import CaptureError, InputError, export_to_stablehlo
from tests.harness import Case, assert_matches, check, f32, runnable

N = Dim("n", min=6, max=600)
TABLE = torch.arange(8000.0).view(2000, 4)


def assigned(x, index, value):
    y = x.clone()
    y[index] = value
    return y


def best(x):
    return x[:, 0].argmax()


USES = {
    "positions": lambda x: (x[len(x) - 1], x[-len(x), None], x[..., len(x) % 4], TABLE[len(x)]),
    "values": lambda x: (x[best(x)], x[best(x).item(), 1:], x[int(best(x))], x[best(x), x[0].argmin()]),
    "sequences": lambda x: (
        x[(0, len(x) - 1), :],
        x[[[0], [len(x) - 1]], [1, 2]],
        x[[best(x), best(x) // 2], 0],
    ),
    "functions": lambda x: (
        *torch.unravel_index(x.argmax(), x.shape),
        (x @ x.T).fill_diagonal_(0).amax(0),
        x.clone().fill_diagonal_(len(x)) + x.nbytes,
    ),
    "layouts": lambda x: (
        x * x.T.stride(1) * x[None].permute(2, 0, 1).stride(2) * x.T.contiguous().T.stride(1),
        x * (x.float() is x) * (x.contiguous() is x) * (x.double() is not x) * (x.T.contiguous() is not x),
        x * x[1:]._is_view() * (not x.T.flatten()._is_view()) * ((x + 1)._base is None),
        x * x.cfloat().conj().is_conj() * (not x.cfloat().is_conj()) * x.cfloat().conj().imag.is_neg(),
    ),
    "comparisons": lambda x: (
        x * torch.equal(x, x + 0) * (not x.equal(x[1:])) * (not x.equal(x[None])),
        x * torch.allclose(x, x + 0.1, atol=0.2) * (not x.allclose(x + 1)),
    ),
    "assignments": lambda x: (assigned(x, len(x) // 2, 1.0), assigned(x, (best(x), slice(2)), x[0, 2:])),
    "counted-shapes": lambda x: (x[None].view(x[None].shape[1:].numel()), x * ((2,) + x.size()).numel()),  # noqa: RUF005
    "arguments": lambda x: (
        F.one_hot(x.argmax(0), num_classes=len(x)),
        F.pad(x, (1, 1), value=len(x)),
        torch.diagonal(input=x, offset=3 - len(x)),
        F.adaptive_max_pool1d(x.T, len(x) // 2),
        *F.adaptive_max_pool2d(x[None], (len(x) // 2, None), return_indices=True),
    ),
}


@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
@pytest.mark.parametrize("use", USES.values(), ids=list(USES))
def test_matches_eager(use, target):
    check(Case(use, f32(N, 4)), target)


def test_a_position_among_any_other_indices():
    chance, mask = random.Random(0), torch.eye(3, dtype=torch.bool)
    others = [None, slice(1, None), slice(None), -1, [2, 0, 1], [True] * 3, mask, mask[0].numpy(), True]
    indices = [[*chance.choices(others, k=2), ..., "position"] for _ in range(40)]
    for index in indices:
        chance.shuffle(index)

    def pick(x, i):
        return [x[tuple(i if isinstance(part, str) else part for part in index)] for index in indices]

    x = torch.randn(3, 3, 3, 3, 3)
    program = export_to_stablehlo(Case(pick).module, (x, torch.tensor(1)))
    for i in map(torch.tensor, (-3, 0, 2)):
        assert_matches(program(x, i), pick(x, i))


@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
def test_a_position_out_of_range_is_an_error(target):
    run = runnable(Case(lambda x, i: x[i], f32(N, 4), torch.tensor(1)), target)
    for i in (7, -8):
        with pytest.raises(InputError):
            run(torch.randn(7, 4), torch.tensor(i))


def test_a_views_offset_is_eagers():
    def offsets(x):
        return x + x[len(x) - 3].storage_offset() + x[1:, 2:].storage_offset() + (x * 2).storage_offset()

    check(Case(offsets, f32(Dim("many", min=3, max=700), 4)))


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: x.untyped_storage().size(),
        lambda x: x.data_ptr() % 64,
        lambda x: x.is_set_to(x),
        lambda x: x[1]._base,
    ],
)
def test_a_question_about_memory_is_refused(ask):
    with pytest.raises(CaptureError, match="memory"):
        Case(lambda x: x * (ask(x) is None), f32(N, 4)).export()


def test_a_buffer_as_a_position():
    class Ring(nn.Module):
        def __init__(self):
            super().__init__()
            self.slots, self.next = nn.Buffer(torch.zeros(3, 4)), nn.Buffer(torch.tensor(0))

        def forward(self, x):
            self.slots[self.next] = x
            self.next.add_(1).remainder_(3)
            return self.slots[self.next] + self.slots[: self.next].sum(0)

    model = Ring().eval()
    program = export_to_stablehlo(model, (torch.randn(4),))
    for x in torch.randn(5, 4):
        assert_matches(program(x), model(x))
