import pytest
import torch
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim

import hlo_export
from hlo_export import InputError, LoweringError
from tests.harness import BATCH, SEQ, TARGETS, Case, check, f32, i64

X = f32(BATCH, SEQ)


def looping(x):
    def step(count, y):
        return count + 1, y.tanh() + x.sum(1, keepdim=True)

    return torch.while_loop(lambda count, y: count < x.shape[1], step, (torch.tensor(0), x * 2))


def counting(x):
    return torch.while_loop(
        lambda i, y: i < x.shape[1], lambda i, y: (i + 1, y + x.select(1, i) * i), (0, x.sum(1))
    )[1]


def scanning(x):
    return scan(lambda total, row: (total * 0.5 + row, total - row.sum()), torch.zeros_like(x[0]), x)


def leading(x, count):
    n = count.item()
    torch._check(n >= 0)
    torch._check(n <= x.shape[1])
    return x[:, :n].sum(1), torch.ones(n, 2)


def without_gradients(x):
    with torch.enable_grad():
        y = x + 1
    with torch.autocast("cpu", enabled=False):
        return y @ x.T


CASES = {
    "cond-on-values": Case(
        lambda x: torch.cond(x[0, 0] > 0, lambda y: y.softmax(1), lambda y: y.flip(1), (x,)), X
    ),
    "cond-on-a-size": Case(lambda x: torch.cond(x.shape[0] > 2, torch.sin, torch.cos, (x,)), X),
    "while": Case(looping, X),
    "while-with-an-int": Case(counting, X),
    "scan": Case(scanning, X),
    "map": Case(lambda x: map_rows(lambda row, y: row.softmax(0) + y, x, x.sum(0)), X),
    "nonzero": Case(lambda x: ((x > 0).nonzero(), x[x > 9]), X),
    "mask-then-reduce": Case(lambda x: (x[x[:, 0] > 0].sum(0), x.masked_select(x < 0).softmax(0)), X),
    "item-as-a-size": Case(leading, X, i64(low=1, high=5)),
    "item-as-a-number": Case(lambda x: x * x.max().item() + (x > 0).sum().item(), X),
    "grad-and-autocast-regions": Case(without_gradients, X),
}


@pytest.mark.filterwarnings("ignore::hlo_export.tflite.LateShapeWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_matches_eager(case, target):
    check(case, target)


def test_branches_of_different_shapes():
    def function(x):
        return torch.cond(x.shape[0] > 2, lambda y: y[:1] + 1, lambda y: torch.cat([y, y]), (x,)).sum(1)

    check(Case(function, f32(BATCH, SEQ)))


def test_autocast():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ x.T).relu()

    check(Case(function, X))


def test_a_broken_check_on_a_value_is_an_error():
    program = CASES["item-as-a-size"].export()
    with pytest.raises(InputError):
        program(torch.zeros(2, 5), torch.tensor(6))


def test_an_index_out_of_range_names_its_line():
    program = Case(lambda x, i: x[i], f32(SEQ), i64(BATCH, high=4)).export()
    with pytest.raises(InputError, match=r"(?s)out of range.*test_control_flow\.py"):
        program(torch.zeros(5), torch.tensor([5]))


def test_a_size_from_values_needs_a_bound_only_in_the_static_forms():
    case = Case(lambda counts: torch.arange(counts.sum().item()) * 2, i64(Dim("n", min=1, max=5), high=4))
    check(case)
    with pytest.raises(LoweringError, match=r"torch\._check"):
        case.export(dynamism="padded")


def test_a_loop_that_ends_only_for_valid_inputs_does_not_hang_the_export():
    class Chase(torch.nn.Module):
        def forward(self, links):
            return torch.while_loop(
                lambda at: at != 2, lambda at: (links.take(at % len(links)),), (links[0] + 0,)
            )[0]

    shapes = ({0: torch.export.Dim("n", min=2, max=9)},)  # cut to 2 links, the example has a cycle
    program = hlo_export.export_to_stablehlo(Chase(), (torch.tensor([1, 3, 0, 2]),), dynamic_shapes=shapes)
    assert program(torch.tensor([3, 2, 0, 1])) == 2
