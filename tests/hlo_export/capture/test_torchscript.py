"""TorchScript converts as Python does. The oracle is TorchScript's own interpreter."""

import copy
import enum
import inspect
import io
import math
import random
from typing import NamedTuple, Optional, Union

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import Tensor, nn
from torch.export import Dim

import hlo_export
from hlo_export import CaptureError, LoweringError, ShapeError, export_to_stablehlo
from hlo_export.cli import main
from tests.harness import (
    BATCH,
    HAS_TORCHSCRIPT,
    SEQ,
    Case,
    Function,
    assert_matches,
    check,
    check_every_size,
    f32,
)

if not HAS_TORCHSCRIPT:
    pytest.skip("this torch has no TorchScript", allow_module_level=True)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")

SIDE = Dim("side", min=6, max=21)


def reloaded(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_torchscript.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


# The language


def branches_and_returns(x):
    if x.size(0) > 4:
        return x[:4].exp()
    if x.size(0) % 2 == 0 and x.dim() == 2:
        x = x * x
    return -x


def branches_on_values(x):
    return x.tanh() if bool(x.sum() > 0) else x - float(x.max())


def loops(x):
    total, step = x[0], 0
    for i in range(x.size(0) - 1, 0, -2):
        if i == 3:
            continue
        total = total + i * x[i]
    for row in x:
        step += 1
        if step > 3:
            break
        total = total * 0.5 + row
    while step < x.size(0):
        step, total = step + 2, total.sin()
    return total


def swaps_in_a_loop(x):
    a, b = x, x + 1
    for _ in range(3):
        a, b = b, a * 2
    return a - b


def append_twice(items: list[Tensor]):
    items.append(items[-1] * 2)
    items += [items[0]]


def containers(x):
    items, table = [x], {"a": x + 1}
    append_twice(items)
    items.insert(0, items.pop(1))
    items.reverse()
    table["b"] = items[-1]
    table.setdefault("c", x * 3)
    del table["a"]
    shape = x.size()[:-1] + [1, -1]  # noqa: RUF005
    scale = sum(sorted([3, 1, 2])[1:]) + len(table.keys()) + int("b" in table) + max(shape)
    return torch.cat(items[1:] + list(table.values())).sum(0) * scale, x.view(shape)


def arithmetic(x):
    n = x.size(0)
    ints = [n // 2, -n // 4, -n % 4, abs(2 - n), min(n, 3), math.ceil(n / 4), int(n * 0.7), n << 2, n & 1]
    floats = [n / 4, math.sqrt(n), n**2, 2**-n, round(n / 2), max(n, 2.5), math.log(n), n // 0.1, n % 0.75]
    return x.sum() + torch.tensor(ints), x.sum() + torch.tensor(floats)


def differs_from_python(x):
    zero, big = x.dim() - 2, x.dim() << 61
    return x.sum() + torch.tensor([1.0 / zero, math.sqrt(zero - 1), float(big * 6 % 1000), x.dim() // 0.1])


def dtypes_and_devices(x):
    steps = torch.arange(x.size(0), dtype=x.dtype, device=x.device)
    empty = torch.tensor(torch.jit.annotate(list[int], []))
    y = x.to(torch.int32) if x.dtype == torch.float32 and not x.is_cuda else x
    return steps[:, None] + y.float().to(x.device).cpu(), torch.cat([empty, y.long()[0]]), x.t().contiguous()


def writes_in_place(x):
    y = torch.zeros(x.size(0) + 1, 3)
    y[1:] = x
    y[:, 0] += 1
    y[y > 1.5] = 0.0
    x.mul_(2)
    return y


def reads_values(x):
    count = int((x[:, 0] > 0).sum())
    first: list[float] = x[0].tolist()
    return x[:count].sum(0) * first[1] + x.min().item()


def scaled(x, by: Union[int, list[int], None], bias: Optional[Tensor] = None):  # noqa: UP007, UP045
    if isinstance(by, int):
        x = x * by
    elif isinstance(by, list):
        x = x * sum(by)
    return x if bias is None else x + bias


def asks_for_types(x):
    return scaled(x, x.size(0)) + scaled(x, [2, 3], x) + scaled(x, None)


class Mean:
    def __init__(self):
        self.total, self.count = torch.zeros(3), 0

    def add(self, x):
        self.total, self.count = self.total + x.sum(0), self.count + x.size(0)


def uses_classes_and_forks(x):
    with torch.no_grad():
        mean = Mean()
        mean.add(x)
        mean.add(torch.jit.wait(torch.jit.fork(branches_and_returns, x)))
    return mean.total / mean.count


def uses_text(x):
    name = "layer {}.{}".format(x.dim(), 1.0)  # noqa: UP032
    return x * len(name) if name.split(" ")[1].startswith("2") else x


def pools_by_a_size(x):
    y = x.t()[None]
    return F.avg_pool1d(y, [x.size(0)]), F.interpolate(y, scale_factor=1.5), F.pad(y, [1, x.size(0)])


FUNCTIONS = [
    branches_and_returns,
    branches_on_values,
    loops,
    swaps_in_a_loop,
    containers,
    arithmetic,
    differs_from_python,
    dtypes_and_devices,
    writes_in_place,
    reads_values,
    asks_for_types,
    uses_classes_and_forks,
    uses_text,
    pools_by_a_size,
]


@pytest.mark.sampled
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_scripted_function(function):
    scripted = torch.jit.script(function)
    check_every_size(Case(lambda x: scripted(x), f32(BATCH, 3)))


@pytest.mark.sampled
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_from_a_file(function):
    check(Case(reloaded(torch.jit.script(function)), f32(BATCH, 3)))


def sizes_as_plain_numbers(x):
    n = x.size(1)
    return F.max_pool1d(x, [n]), torch.linspace(0, 1, n), torch.arange(0, n / 7, 0.3), torch.hann_window(n)


@pytest.mark.parametrize("trace", [False, True])
def test_a_size_that_an_op_takes_as_a_plain_number_stays_dynamic(trace):
    function = sizes_as_plain_numbers
    function = torch.jit.trace(function, torch.ones(2, 9)) if trace else torch.jit.script(function)
    check(Case(lambda x: function(x), f32(2, Dim("length", min=2, max=600))))


def recurs(x):
    h, steps = torch.zeros(3), torch.jit.annotate(list[Tensor], [])
    for t in range(x.size(0)):
        h = (h + x[t]).tanh()
        steps.append(h)
    return torch.stack(steps)


def recurs_over_a_list(x):
    h, steps, rows = torch.zeros(3), torch.jit.annotate(list[Tensor], []), x.unbind(0)
    for t in range(len(rows)):
        h = (h + rows[t]).tanh()
        steps += [h]
    return torch.stack(steps)


def recurs_in_strides(x):
    h = torch.zeros(3)
    for t in range(1, x.size(0), 2):
        h = (h + x[t]).tanh()
    return h


def recurs_over_chunks(x):
    h, steps = torch.zeros(1, 3), torch.jit.annotate(list[Tensor], [])
    for chunk in x.split(4):
        h = (h + chunk.sum(0)).tanh()
        steps.append(h)
    return torch.cat(steps)


@pytest.mark.sampled
@pytest.mark.parametrize("function", [recurs, recurs_over_chunks, recurs_over_a_list, recurs_in_strides])
def test_a_loop_over_a_wide_range(function):
    scripted = torch.jit.script(function)
    check(Case(lambda x: scripted(x), f32(Dim("steps", min=1, max=1000), 3)))


def random_formula(rng, depth):
    if not depth:
        return rng.choice(["n", "n", "3", "-2", "0.75", "(n - 3)"])
    left, right = (random_formula(rng, depth - 1) for _ in range(2))
    divisor = rng.choice(["n", "4", "-3", "0.5"])
    forms = [f"({left} {sign} {right})" for sign in "+-*"] + [
        f"({left} {sign} {divisor})" for sign in ("/", "//", "%")
    ]
    return rng.choice([*forms, f"max({left}, {right})", f"abs({left})", f"int({left})"])


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(12))
def test_random_arithmetic_on_a_size(seed):
    formula = random_formula(random.Random(seed), 3)
    unit = torch.jit.CompilationUnit(f"def f(x):\n  n = x.size(0)\n  return x + {formula}\n")
    check_every_size(Case(lambda x: unit.f(x), f32(BATCH)))


def takes_numbers(x, sizes: list[int], scale: float, dtype: int, shift: float = 0.5):
    sizes.append(1)
    return (torch.ones(sizes) * x[..., None] * scale + shift).to(dtype) + torch.tensor(scale)


def test_arguments_are_converted_and_copied():
    scripted = torch.jit.script(takes_numbers)

    def call(x):
        sizes = list(x.shape)
        return scripted(x, sizes, dtype=torch.int32, scale=len(x)) * len(sizes), scripted(x, x.shape, 2, 6)

    check(Case(call, f32(BATCH, 3)))


class Pair(NamedTuple):
    values: Tensor
    sizes: tuple[int, int]


class Nested(nn.Module):
    def forward(self, inputs: dict[str, Tensor], scale: float = 2.0):
        x = inputs["x"]
        return {"pair": Pair(x * scale, (x.size(0), 1))}


def test_the_signature_and_the_results_keep_their_names():
    model = reloaded(torch.jit.script(Nested()))
    shapes = {"inputs": {"x": {0: BATCH}}}
    program = export_to_stablehlo(model, ({"x": torch.ones(2)},), dynamic_shapes=shapes, verify=True)
    pair = program(inputs={"x": torch.ones(5)})["pair"]
    assert (pair.values.tolist(), pair.sizes) == ([2] * 5, (5, 1))


# Modules


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
        self.blocks = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(2))
        self.up, self.drop, self.head = nn.ConvTranspose2d(4, 4, 2, 2), nn.Dropout(), nn.Linear(4, 2)
        self.stem[1].running_var.uniform_(0.5, 2)

    def forward(self, image):
        x = self.stem(image)
        for block in self.blocks:
            x = 1 - block(self.stem[2](x)) * 0.5
        x = F.interpolate(self.up(x), size=image.shape[2:], mode="bilinear")
        return self.head(self.drop(x.reshape(x.size(0), 4, x.size(2) * x.size(3)).mean(2)))


def traced(model):
    return torch.jit.trace(model, torch.rand(2, 3, 8, 8))


FORMS = {
    "scripted": torch.jit.script,
    "traced": traced,
    "scripted-file": lambda model: reloaded(torch.jit.script(model)),
    "traced-file": lambda model: reloaded(traced(model)),
    "scripted-frozen": lambda model: torch.jit.freeze(torch.jit.script(model)),
    "traced-frozen-file": lambda model: reloaded(torch.jit.freeze(traced(model))),
}


@pytest.mark.sampled
@pytest.mark.parametrize("form", FORMS)
def test_a_network_in_each_form(form):
    model = FORMS[form](Net().eval())
    shapes = {"image": {0: BATCH, 2: SIDE}}
    program = export_to_stablehlo(model, (torch.rand(2, 3, 8, 8),), dynamic_shapes=shapes)
    assert form == "traced-frozen-file" or "head.weight" in program.polymorphic.weights
    for run in (program, hlo_export.to_tflite(program)):
        for image in (torch.rand(1, 3, 6, 8), torch.rand(6, 3, 21, 8)):
            assert_matches(run(image), model(image))


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.recur, self.attend = nn.LSTM(4, 4, batch_first=True), nn.MultiheadAttention(4, 2)
        self.encode = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        x = self.encode(self.recur(x)[0])
        return self.attend(x, x, x)[0]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["scripted", "traced"])
def test_stock_layers_for_sequences(form):
    model = Sequence().eval()
    model = (
        torch.jit.script(model)
        if form == "scripted"
        else torch.jit.trace(model, torch.rand(2, 5, 4), check_trace=False)
    )
    check(Case(model, f32(BATCH, SEQ, 4)))


def test_a_trace_keeps_what_it_baked_in():
    baked = torch.jit.trace(lambda x: x[: len(x) - 1] * (2 if x.size(0) > 3 else 1), torch.ones(4))
    program = export_to_stablehlo(Function(baked), (torch.ones(2),), dynamic_shapes=(({0: BATCH},),))
    assert [program(torch.ones(n)).tolist() for n in (2, 6)] == [[2] * 2, [2] * 3]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x * factor


class Mode(enum.Enum):
    PLAIN = 1
    TWICE = 2


def shift_input(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0] + 1,)


class WithPython(nn.Module):
    def __init__(self):
        super().__init__()
        self.mode, self.inner = Mode.TWICE, nn.Linear(3, 3)
        for module in (self, self.inner):
            module.register_forward_pre_hook(shift_input)

    @torch.jit.ignore
    def in_python(self, x):
        return x * {2: 5}.get(len(x), 1) + self.inner.bias

    def forward(self, x):
        return self.in_python(self.inner(x)) * (self.mode.value if self.mode != Mode.PLAIN else 0)


class Subclass(torch.jit.ScriptModule):
    __constants__ = ("power",)

    def __init__(self):
        super().__init__()
        self.power, self.layer = 2, nn.Linear(3, 3)

    @torch.jit.script_method
    def step(self, x):
        return self.layer(x) ** self.power

    def forward(self, x):
        return self.step(x) + self.layer.bias * self.power


MIXED = {
    "hooks-enums-and-ignored": lambda: torch.jit.script(WithPython()),
    "subclass": Subclass,
    "autograd-function": lambda: torch.jit.trace(lambda x: Doubled.apply(x, 2) + 1, torch.ones(2, 3)),
    "method-alone": lambda: torch.jit.script(nn.Linear(3, 2)).forward,
    "child": lambda: nn.Sequential(nn.Tanh(), torch.jit.script(nn.PReLU(3)), torch.jit.script(nn.Softplus())),
}


@pytest.mark.sampled
@pytest.mark.parametrize("make", MIXED.values(), ids=list(MIXED))
def test_scripts_and_python_call_each_other(make):
    model = make()
    program = export_to_stablehlo(
        Function(model).eval(), (torch.ones(3, 3),), dynamic_shapes=(({0: BATCH},),)
    )
    for x in (torch.randn(1, 3), torch.randn(2, 3), torch.randn(6, 3)):
        assert_matches(program(x), model(x))


class Gate(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def forward(self, x):
        return x.sin() if bool(x.sum() > self.limit) else x + 1


def test_the_branches_of_scripted_layers_do_not_multiply():
    check(Case(torch.jit.script(nn.Sequential(*(Gate(float(i)) for i in range(10)))), f32(BATCH, 3)))


# State


class Stream(nn.Module):
    seen: list[int]

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("last", torch.zeros(3))
        self.memory, self.calls, self.seen = torch.zeros(0), 0, [0]

    def forward(self, x):
        if len(self.memory) == 0:
            self.memory = torch.ones(3)
        self.memory = self.memory / 2 + x.mean(0)
        self.total += x.sum(0)
        self.last = self.last + x[-1]
        self.calls += 1
        y = x * self.memory + self.total * self.calls + self.seen[0] + self.last
        self.seen[0] = x.size(0)
        return y


class Owner(nn.Module):
    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    def forward(self, x):
        y = self.stream(x) + self.stream.calls
        self.stream.memory = self.stream.memory.tanh()
        return y


@pytest.mark.parametrize("wrap", [reloaded, Owner], ids=["alone", "inside"])
def test_state_is_carried_and_the_module_is_left_as_it_was(wrap):
    model = wrap(torch.jit.script(Stream()))
    stream = getattr(model, "stream", model)
    eager, kind, attributes = copy.deepcopy(model), type(stream), vars(stream)
    program = export_to_stablehlo(model, (torch.ones(2, 3),), dynamic_shapes=({0: BATCH},), verify=True)
    assert type(stream) is kind and vars(stream) is attributes
    assert (stream.calls, stream.seen, stream.memory.numel(), stream.total.tolist()) == (0, [0], 0, [0] * 3)
    for x in map(torch.randn, [(2, 3), (6, 3), (1, 3), (4, 3)]):
        wanted = eager(x)
        assert_matches(program(x), wanted)
        assert_matches(model(x), wanted)
    assert hlo_export.verify(program).ok and (stream.calls, stream.seen) == (4, [4])


def test_a_trace_that_writes_to_a_constant_has_state():
    total = torch.zeros(3)
    function = torch.jit.trace(lambda x: total.add_(x) * 1, torch.zeros(3), check_trace=False)
    program = export_to_stablehlo(Function(function), (torch.ones(3),), verify=True)
    assert [program(torch.ones(3))[0].item() for _ in range(3)] == [1, 2, 3] and not total.any()


def test_verify_compares_with_torchscript_itself(monkeypatch):
    from hlo_export.capture.torchscript import operators

    monkeypatch.setitem(operators.SCOPE, "in_64_bits", lambda number: number + 1)
    unit = torch.jit.CompilationUnit("def f(x):\n  return x * (x.size(0) * 2)\n")
    with pytest.raises(hlo_export.VerificationError):
        export_to_stablehlo(Function(unit.f), (torch.ones(3),), verify=True)


# Errors


class Picky(nn.Module):
    def forward(self, x):
        if x.size(0) > 4:
            raise ValueError(f"{x.size(0)} rows are too many")
        assert bool(x.min() >= 0), "negative"
        return x


def test_an_exception_limits_the_sizes_or_fails_the_call():
    model = reloaded(torch.jit.script(Picky()))
    with pytest.raises(CaptureError, match=f"(?s)too many.*{line_of(Picky, 'raise')}.*max=4"):
        export_to_stablehlo(model, (torch.ones(2),), dynamic_shapes=({0: BATCH},))
    program = export_to_stablehlo(model, (torch.ones(2),), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert program(torch.ones(4)).tolist() == [1] * 4
    with pytest.raises(ShapeError):
        program(torch.ones(5))
    with pytest.raises(hlo_export.ExportError, match="negative"):
        program(-torch.ones(4))
    with pytest.raises(CaptureError, match=f"(?s)the model fails.*5 rows.*{line_of(Picky, 'raise')}"):
        export_to_stablehlo(model, (torch.ones(5),))


@torch.library.custom_op("test_torchscript::unknown", mutates_args=())
def unknown(x: Tensor) -> Tensor:
    return x.clone()


class Unknown(nn.Module):
    def forward(self, x):
        y = x + 1
        return torch.ops.test_torchscript.unknown(y)


@pytest.mark.sampled
@pytest.mark.parametrize("form", FORMS)
def test_an_op_without_a_rule_is_reported_at_the_scripts_line(form):
    model = FORMS[form](nn.Sequential(nn.ReLU(), Unknown()).eval())
    with pytest.raises(LoweringError, match=line_of(Unknown, "unknown(y)")):
        export_to_stablehlo(model, (torch.ones(2),))
    assert model(torch.ones(2)).tolist() == [2, 2]


def in_autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return x @ x


def test_what_only_a_pass_of_torchscripts_does_is_refused():
    with pytest.raises(CaptureError, match="autocast"):
        export_to_stablehlo(Function(torch.jit.script(in_autocast)), (torch.ones(2, 2),))


def test_a_script_in_training_mode_gives_a_warning():
    with pytest.warns(UserWarning, match=r"1 \(BatchNorm1d\) is in training mode"):
        export_to_stablehlo(
            torch.jit.script(nn.Sequential(nn.ReLU(), nn.BatchNorm1d(3))), (torch.rand(2, 3),)
        )


# Files on the command line


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.memory = nn.Conv1d(2, 3, 3), torch.zeros(3)

    def forward(self, wave, rate: int):
        wave = wave[..., ::2] if rate == 32000 else wave
        self.memory = self.memory / 2 + self.front(wave).mean((0, 2))
        return self.memory * 2

    @torch.jit.export
    def reset(self):
        self.memory = torch.zeros(3)


def command(*args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)))
    assert result.exit_code == status, result.output
    return result.output


def test_a_file_on_the_command_line(tmp_path):
    model, file, output = torch.jit.script(Detector()), tmp_path / "net.pt", tmp_path / "net.tflite"
    model.save(file)
    suggestion = command("export", file, "-o", output, status=1)
    assert "--shape wave=batch,2,length" in suggestion and "--arg rate=INT" in suggestion
    flags = ["--shape", "wave=1,2,n", "--dim", "n=8:64", "--arg", "rate=32000"]
    command("export", file, "-o", output, *flags, "--verify")
    command("verify", output, file)
    run = hlo_export.TFLiteModel.load(output)
    for wave in (torch.randn(1, 2, 9), torch.randn(1, 2, 64)):
        assert_matches(run(wave, 32000), model(wave, 32000))
    assert "--arg names 'r'" in command("export", file, "-o", output, *flags, "--arg", "r=1", status=1)
    command("export", file, "-o", output, *flags, "--method", "reset", "--method", "forward", "--verify")


def test_a_checkpoint_is_no_script(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "net.pt")
    assert "no TorchScript" in command("export", tmp_path / "net.pt", "-o", tmp_path / "net", status=1)
    assert "does not exist" in command("export", tmp_path / "other.jit", "-o", tmp_path / "net", status=1)


@pytest.mark.parametrize("names", [("forward", "reset"), ("reset", "forward")])
def test_the_methods_of_a_script_share_its_state(names):
    model, calls = (
        reloaded(torch.jit.script(Detector())),
        {"forward": (torch.randn(1, 2, 9), 8000), "reset": ()},
    )
    programs = hlo_export.export_methods(model, {name: calls[name] for name in names}, verify=True)
    assert list(programs["forward"].state) == ["memory"]
    for name in ("forward", "forward", "reset", "forward"):
        assert_matches(programs[name](*calls[name]), getattr(model, name)(*calls[name]))


def test_separate_exports_of_a_script_share_its_state_in_one_file():
    model, wave = torch.jit.script(Detector()), torch.randn(1, 2, 9)
    programs = {
        "step": export_to_stablehlo(model, (wave, 8000)),
        "reset": export_to_stablehlo(model.reset, ()),
    }
    wanted = [model(wave, 8000) for _ in range(2)]
    file = hlo_export.to_tflite(programs)
    assert_matches([file["step"](wave, 8000) for _ in range(2)], wanted)
    file["reset"]()
    assert_matches(file["step"](wave, 8000), wanted[0])


def test_a_function_or_a_method_as_the_root():
    for root in (torch.jit.script(branches_and_returns), torch.jit.script(nn.Linear(3, 2)).forward):
        shapes = torch.export.ShapesCollection()
        shapes[example := torch.ones(2, 3)] = {0: BATCH}
        program = export_to_stablehlo(root, (example,), dynamic_shapes=shapes, verify=True)
        assert_matches(program(x := torch.randn(5, 3)), root(x))


def test_a_torch_without_torchscript_names_one_that_has_it(tmp_path, monkeypatch):
    torch.jit.save(torch.jit.script(nn.ReLU()), tmp_path / "net.pt")
    monkeypatch.delattr(torch.jit, "load")
    arguments = ["export", str(tmp_path / "net.pt"), "-o", str(tmp_path / "net.tflite"), "--shape", "input=3"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code != 0 and 'pip install "torch<2.15"' in result.output
