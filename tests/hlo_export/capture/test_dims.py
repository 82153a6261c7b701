import collections
import copy
import dataclasses
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from hlo_export import CaptureError, ShapeError, SizeLimitWarning, export_to_stablehlo
from tests.harness import BATCH, SEQ, Case, Function, check, f32

HEIGHT, WIDTH = 2 * Dim("height", min=1, max=320), 2 * Dim("width", min=1, max=320)


def export(function, *examples, shapes):
    return export_to_stablehlo(Function(function), examples, dynamic_shapes=(shapes,))


def assert_agrees(program, model, *shapes):
    for shape in shapes:
        x = torch.randn(shape)
        torch.testing.assert_close(program(x), model(x).detach())


def test_the_users_names_reach_the_ir_and_the_messages():
    program = export_to_stablehlo(nn.MaxPool2d(2), dynamic_shapes=((1, 1, HEIGHT, WIDTH),))
    assert 'hlo_export.shape = "1, 1, 2*height, 2*width"' in program.text()
    assert_agrees(program, nn.MaxPool2d(2), (1, 1, 2, 2), (1, 1, 640, 6))
    with pytest.raises(
        ShapeError, match=r"^input: axis 2 is 641, but must be 2\*height with 1 <= height <= 320$"
    ):
        program(torch.zeros(1, 1, 641, 2))


@pytest.mark.parametrize(
    "dim", [Dim("n"), Dim("n", min=1, max=9), Dim.AUTO, Dim.DYNAMIC, Dim.DYNAMIC(min=1, max=9)]
)
def test_an_example_of_size_one_stays_dynamic(dim):
    model = nn.Linear(3, 2)
    assert_agrees(
        export_to_stablehlo(model, (torch.randn(1, 3),), dynamic_shapes=({0: dim},)), model, (1, 3), (9, 3)
    )


SIDE = Dim("side", min=5, max=40)
REFUSED_BY_TORCH = {
    "shrinks-to-one": Case(
        nn.Sequential(*(nn.Conv2d(2, 2, 3, 2, 1) for _ in range(3))), f32(1, 2, SIDE, SEQ)
    ),
    "ceil-mode": Case(lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True).flatten(1), f32(1, 2, SIDE, SEQ)),
    "max-pool-1d": Case(nn.MaxPool1d(3), f32(BATCH, 2, SIDE)),
    "adaptive-pool-1d": Case(nn.AdaptiveAvgPool1d(3), f32(BATCH, 2, SIDE)),
    "lstm": Case(nn.LSTM(3, 4, batch_first=True), f32(BATCH, SEQ, 3)),
    "gru": Case(nn.GRU(3, 4, 2, bidirectional=True), f32(SEQ, BATCH, 3)),
    "rnn": Case(nn.RNN(3, 4), f32(SEQ, 3)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("case", REFUSED_BY_TORCH.values(), ids=list(REFUSED_BY_TORCH))
def test_needless_refusals_are_gone(case):
    check(case)


def test_attention_with_a_bias_key():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 2, add_bias_kv=True)

        def forward(self, x):
            return self.attention(x, x, x)

    check(Case(Net(), f32(SEQ, BATCH, 4)))


def test_divisibility_is_enforced():
    program = export(lambda x: x.view(-1, 3), torch.zeros(6), shapes=({0: Dim.DYNAMIC},))
    assert program(torch.zeros(12)).shape == (4, 3)
    with pytest.raises(ShapeError, match=r"test_dims\.py"):
        program(torch.zeros(7))


def test_a_relation_between_two_dims_is_enforced():
    def function(x, y):
        return y.narrow(0, 0, len(x)) + x

    with pytest.warns(SizeLimitWarning, match="needs batch <= seq"):
        program = export(
            function,
            torch.zeros(3),
            torch.zeros(5),
            shapes=({0: BATCH}, {0: SEQ}),
        )
    assert program(torch.ones(6), torch.ones(7)).sum() == 12
    with pytest.raises(ShapeError, match="batch"):
        program(torch.ones(6), torch.ones(4))


def test_unnamed_axes_that_must_agree_become_one_dim():
    program = export(torch.add, torch.zeros(3), torch.zeros(3), shapes=({0: Dim.AUTO}, {0: Dim.AUTO}))
    assert len(program.signature.sizes.dims) == 1
    with pytest.raises(ShapeError):
        program(torch.ones(4), torch.ones(5))


@pytest.mark.parametrize(
    ("function", "valid"),
    [
        (lambda x, y: torch.ones(9).narrow(0, 0, len(x)) * x, (9, 4)),
        (lambda x, y: x.view(-1, 3), (12, 4)),
        (lambda x, y: x + y, (8, 8)),
        (lambda x, y: x * torch.ones(6), (6, 9)),
    ],
    ids=["bound", "divisibility", "equality", "fixed"],
)
def test_a_refusal_names_the_line_and_a_declaration_that_works(function, valid):
    example, shapes = (
        (torch.zeros(6), torch.zeros(6)),
        ({0: Dim("n", min=1, max=20)}, {0: Dim("m", min=1, max=20)}),
    )
    with pytest.raises(CaptureError, match=r"test_dims\.py:\d+") as caught:
        export(function, *example, shapes=shapes)
    scope = {"Dim": Dim}
    exec("\n".join(line.strip() for line in str(caught.value).partition("declare:")[2].splitlines()), scope)
    program = export_to_stablehlo(Function(function), example, dynamic_shapes=scope["dynamic_shapes"])
    inputs = [torch.randn(size) for size in valid]
    torch.testing.assert_close(program(*inputs), function(*inputs))


def test_sizes_at_which_pytorch_fails_are_left_out():
    program = export_to_stablehlo(
        nn.Conv1d(1, 1, 5), (torch.zeros(1, 1, 9),), dynamic_shapes=({2: Dim("n", max=20)},)
    )
    with pytest.raises(ShapeError, match="5 <= n <= 20"):
        program(torch.zeros(1, 1, 4))


@pytest.mark.parametrize("width", [1, 3])
def test_a_fixed_auto_axis_warns(width):
    with pytest.warns(UserWarning, match=r"axis 1 of input is Dim\.AUTO"):
        export_to_stablehlo(
            nn.Linear(width, 2), (torch.zeros(4, width),), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},)
        )


def test_auto_axes_that_broadcast_in_the_example_are_fixed():
    def function(x, y):
        return torch.div(x, y, rounding_mode="floor")

    with pytest.warns(UserWarning, match=r"Dim\.AUTO"):
        program = export(function, torch.ones(3, 1), torch.ones(1, 4), shapes=([Dim.AUTO] * 2,) * 2)
    x, y = torch.randn(5, 1), torch.randn(1, 2)
    assert torch.equal(program(x, y), function(x, y))


def test_only_a_training_mode_that_matters_warns():
    with pytest.warns(UserWarning, match="training mode"):
        export_to_stablehlo(nn.Sequential(nn.Dropout()), (torch.zeros(4),))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        export_to_stablehlo(nn.ReLU(), (torch.zeros(4),))


Pair = collections.namedtuple("Pair", "total count")


@dataclasses.dataclass
class Box:
    corners: torch.Tensor


torch.export.register_dataclass(Box)


class Nested(nn.Module):
    def forward(self, x, extras, unused, box, steps, *, scale=1.0, bias=None):
        y = (x + extras["b"][0] - extras["a"]) * scale + bias + box.corners
        return {"pair": Pair(y.sum(), x.shape[0]), "more": [y[:steps], None, 3], "box": Box(y)}


def nested_call(rows, steps):
    x = torch.randn(5, rows, 2)
    return (x[0], {"b": [x[1]], "a": x[2]}, torch.zeros(1), Box(x[3]), steps), {"bias": x[4, 0], "scale": 2.0}


def test_nested_keyword_and_integer_inputs():
    rows = {0: BATCH}
    shapes = {"x": rows, "extras": {"a": rows, "b": [rows]}, "box": [rows], "steps": Dim.DYNAMIC}
    program = export_to_stablehlo(Nested(), *nested_call(4, 2), dynamic_shapes=shapes)
    assert [spec.name for spec in program.signature.inputs][:4] == ["x", "extras_b_0", "extras_a", "unused"]
    assert [spec.name for spec in program.signature.outputs][:3] == ["pair_total", "pair_count", "more_0"]
    args, kwargs = nested_call(6, 3)
    got, wanted = program(*args, **kwargs), Nested()(*args, **kwargs)
    torch.testing.assert_close(got.pop("box").corners, wanted.pop("box").corners)
    torch.testing.assert_close(got, wanted)
    assert isinstance(got["pair"], Pair)
    with pytest.raises(ShapeError, match=r"scale: was fixed to 2\.0"):
        program(*args, **{**kwargs, "scale": 3.0})


def test_a_shapes_collection():
    x, shapes = torch.zeros(3, 2), torch.export.ShapesCollection()
    shapes[x] = {0: BATCH}
    assert_agrees(export_to_stablehlo(nn.Tanh(), (x,), dynamic_shapes=shapes), nn.Tanh(), (5, 2))


@pytest.mark.parametrize(
    ("args", "shapes", "message"),
    [
        ((torch.zeros(3),), ({1: BATCH},), "has 1 axes"),
        ((torch.zeros(7),), ({0: BATCH},), "is 7 in the example, but must be batch"),
        ((torch.zeros(3),), ({0: HEIGHT},), r"2\*height"),
        ((torch.zeros(3, 4),), ({0: BATCH, 1: BATCH},), "an earlier axis"),
        ((torch.zeros(3),), {"x": {0: BATCH}}, "the inputs are input"),
        ((torch.zeros(3),), ({0: "batch"},), "not a Dim"),
        ((torch.zeros(3), 1), None, "do not fit forward"),
        (None, ({2: HEIGHT},), "spell out every axis"),
    ],
)
def test_bad_declarations(args, shapes, message):
    with pytest.raises(CaptureError, match=message):
        export_to_stablehlo(nn.Tanh(), args, dynamic_shapes=shapes)


def test_the_model_and_the_example_are_left_unchanged():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.lstm, self.calls, self.seen = nn.BatchNorm1d(3), nn.LSTM(3, 3), 0, []

        def forward(self, x):
            self.calls += 1
            self.seen.append(1)
            return self.lstm(self.norm(x.add_(1)))[0]

    model, x = Net(), torch.zeros(4, 3)
    random_state = torch.get_rng_state()
    before, attributes = copy.deepcopy(model), dict(vars(x))
    with pytest.warns(UserWarning, match="training"):
        export_to_stablehlo(model, (x,), dynamic_shapes=({0: Dim("n")},))
    assert (model.calls, model.seen, model.training, vars(x)) == (0, [], True, attributes)
    assert not model._forward_pre_hooks and not model._forward_hooks and not x.any()
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), before.state_dict())
    torch.testing.assert_close(model(x.clone()), before(x.clone()))


def test_an_axis_of_one_broadcasts_in_a_decomposition():
    x, y = torch.tensor([[0.0], [1.0]]), torch.arange(3.0)
    shapes = (({0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim.AUTO}),)
    program = export_to_stablehlo(Function(torch.heaviside), (x, y), dynamic_shapes=shapes)
    assert torch.equal(program(x, y[:2]), torch.heaviside(x, y[:2]))


def test_a_module_with_its_own_call_takes_a_shapes_collection():
    class Double(torch.nn.Module):
        def __call__(self, x):
            return 2 * x

    example, shapes = torch.ones(3), torch.export.ShapesCollection()
    shapes[example] = {0: Dim("n", min=1, max=9)}
    program = export_to_stablehlo(Double(), (), {"x": example}, dynamic_shapes=shapes)
    assert program(x=torch.ones(5)).tolist() == [2] * 5
