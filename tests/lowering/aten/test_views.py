import pytest
import torch
from torch.export import Dim

import hlo_export
from tests.harness import BATCH, SEQ, Case, check, f32, i32, i64

X, ANY = f32(BATCH, SEQ), Dim("any", min=0, max=9)

VIEWS = {
    "reshapes": Case(
        lambda x: (x.view(-1), x.t().reshape(x.shape[0], -1), x[None].flatten(1), x.unflatten(0, (1, -1))), X
    ),
    "axes": Case(
        lambda x: (x[:, None].permute(2, 0, 1), x.T, x[None].squeeze(0), x[..., None].movedim(2, 0)), X
    ),
    "expand": Case(lambda x: (x[:, :1].expand(3, -1, x.shape[1]), x[0].expand_as(x)), X),
    "slices": Case(lambda x: (x[:, 1:], x[:, :-1], x[:, -3:], x[:, 1::3], x[:, -1], x[x.shape[0] // 2]), X),
    "slices-past-the-end": Case(lambda x: (x[:, :7].sum(1), x[:, 7:] + 1, x[:, -9:], x[2:, 5:3]), X),
    "slices-of-nothing": Case(lambda x: (x[:], x.t(), x[::2], x.flip(0), torch.cat([x, x])), f32(ANY, 2)),
    "slice-by-another-size": Case(
        lambda x: (x[:, : x.shape[0]], x[:, -x.shape[0] :], x[:, :: x.shape[0]]), X
    ),
    "narrow": Case(lambda x: (x.narrow(1, 1, 3), x.narrow(1, -2, 2)), X),
    "split": Case(lambda x: (*x.split([1, x.shape[1] - 1], 1), *x.chunk(2, 1), *x.tensor_split(2, 1)), X),
    "unbind": Case(lambda x: x.unbind(1), f32(BATCH, 3)),
    "diagonals": Case(lambda x: (x.diagonal(), x.diagonal(2), x.diagonal(-2, 1, 0)), X),
    "unfold": Case(lambda x: x.unfold(1, 3, 2), X),
    "as-strided": Case(lambda x: x.as_strided((x.shape[0], 2, 2), (x.shape[1], 1, 2)), X),
    "unfold-by-a-size": Case(lambda x: x.unfold(1, x.shape[1] // 2, 2), X),
    "linspace-by-a-size": Case(lambda x: x + torch.linspace(-1, 1, x.shape[1]), X),
    "len": Case(lambda x: x.reshape(len(x), -1, 1) / len(x), X),
    "reinterpret": Case(lambda x: x.view(torch.int32) & 0xFF, X),
    "scatters": Case(
        lambda x: (
            x.slice_scatter(-x[:, 1::2], 1, 1, None, 2),
            x.select_scatter(x[:, 0], 1, -1),
            x.diagonal_scatter(-x.diagonal()),
        ),
        X,
    ),
    "sizes-as-numbers": Case(
        lambda x: (x * x.shape[1] ** -0.5, x / (x.shape[0] / 3), x[:, : int(x.shape[1] * 0.5)]), X
    ),
}


def through_views(x):
    y = x.clone()
    row, column, flat = y[0], y.t()[1::2], y.view(-1)
    row.add_(1)
    column *= 2
    flat[-1] = 7
    y.diagonal().neg_()
    return y, row + 0, column.sum(0), flat


def copies_stay_apart(x):
    y = x.clone()
    alias, copy, wide = y.to(torch.float32).contiguous(), y.t().contiguous(), y.double()
    y.mul_(3)
    return alias, copy, wide


def through_chunks(x):
    y = torch.zeros(x.shape[0], 6)
    left, right = y.chunk(2, 1)
    right += x[:, :3]
    y.unsqueeze_(0)
    torch.nn.functional.dropout(left, 0.5, False).fill_(2)
    return y


def into_out(x):
    y = torch.empty_like(x)
    torch.add(x, 1, out=y)
    return y.relu_()


def integers_in_place(x, y):
    x += y
    x[:, 0] //= 2
    return x.sum()


WRITES = {
    "through-views": Case(through_views, X),
    "copies-stay-apart": Case(copies_stay_apart, f32(Dim("rows", min=2, max=5), SEQ)),
    "through-chunks": Case(through_chunks, X),
    "out": Case(into_out, X),
    "inputs": Case(integers_in_place, i32(BATCH, SEQ), i64(SEQ)),
}
CASES = {**VIEWS, **WRITES}


@pytest.mark.parametrize("target", ["polymorphic", "padded"])
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_matches_eager(case, target):
    check(case, target)


def test_as_strided_in_place_on_a_view_is_refused():
    with pytest.raises(hlo_export.LoweringError, match="contiguous"):
        Case(lambda x: x[:, 1:].as_strided_((2,), (1,)), X).export()
