"""Several methods of one model, with one state."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import hlo_export
from hlo_export import (
    CaptureError,
    ExportError,
    ShapeError,
    TFLiteModel,
    VerificationError,
    export_methods,
    export_to_stablehlo,
    to_tflite,
    verify,
)
from tests.harness.methods import (
    MODELS,
    ROWS,
    Base,
    Caches,
    Calls,
    Counts,
    Rebinds,
    ResetsToNone,
    Switches,
    assert_follows,
    examples,
    shapes,
)

pytestmark = pytest.mark.filterwarnings("ignore::hlo_export.tflite.LateShapeWarning")


def exported(model, **options):
    return export_methods(model, examples(model), dynamic_shapes=shapes(model), **options)


def apart(model):
    """Each wrapper has another name for the model."""
    return {
        name: export_to_stablehlo(
            Calls(model, name, f"for_{name}").eval(), args, dynamic_shapes=(({0: ROWS},),) if args else None
        )
        for name, args in examples(model).items()
    }


@pytest.mark.parametrize("kind", MODELS)
def test_methods_follow_the_model_in_any_order(kind):
    assert_follows(to_tflite(exported(kind())), kind())


@pytest.mark.sampled
@pytest.mark.parametrize("kind", MODELS)
def test_programs_that_were_exported_apart_do_too(kind):
    assert_follows(to_tflite(apart(kind())), kind())


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_on_xla_and_in_variables(kind):
    programs = exported(kind(), verify=True)
    assert_follows(programs, kind())
    assert_follows(to_tflite(programs, state="variables", verify=True), kind())
    assert to_tflite(apart(kind()), verify=True).verification.ok


def test_buckets_share_the_state():
    programs = exported(Base(), dynamism="padded")
    programs["step"] = programs["step"].with_buckets(rows=[2])
    assert_follows(programs, Base(), count=8)
    assert_follows(to_tflite(programs, target="gpu", buckets={"rows": [2]}), Base())


def test_each_takes_only_the_state_that_it_needs():
    programs = exported(Switches())
    assert "level" not in programs["reset"].signature.ports.state
    assert programs.state.keys() == programs["reset"].state.keys() == {"level", "gain", "phase"}
    assert exported(Caches()).state.keys() == {"level"}


def test_a_refined_program_shares_the_state_of_its_source():
    model, x = Base(), torch.randn(2, 4)
    step = export_to_stablehlo(model.step, (x,), dynamic_shapes=({0: ROWS},))
    peek = export_to_stablehlo(model.peek, (x,), dynamic_shapes=({0: ROWS},)).refine(x)
    for programs in (
        {"step": step, "two": step.refine(x)},
        {"step": step, "two": step.refine(x), "peek": peek},
    ):
        edge, eager = to_tflite(programs), Base()
        for name in programs:
            torch.testing.assert_close(edge[name](x), getattr(eager, name.replace("two", "step"))(x).detach())
        with pytest.raises(ShapeError):
            edge["two"](x[:1])


@pytest.mark.parametrize("state", ["explicit", "variables"])
def test_two_models_with_equal_names_share_nothing(state):
    first, second, x = Base(), Base(), torch.randn(3, 4)
    programs = {
        f"{name}{number}": export_to_stablehlo(getattr(model, name), (x,))
        for number, model in enumerate((first, second))
        for name in ("step", "peek")
    }
    edge = to_tflite(programs, state=state, verify=True)
    edge["step0"](x), first.step(x)
    torch.testing.assert_close(edge["peek0"](x), first.peek(x).detach())
    torch.testing.assert_close(edge["peek1"](x), second.peek(x).detach())
    torch.testing.assert_close(edge.state, {"level": first.level, "level_1": second.level})


@torch.no_grad()
def test_a_model_that_has_moved_on_is_converted_as_it_was_exported():
    model = Counts()
    programs = apart(model)
    model.step(torch.ones(5, 4)), model.mix.weight.add_(1)
    before = copy.deepcopy(model)
    assert_follows(to_tflite(programs), Counts())
    assert model.count == 5
    torch.testing.assert_close(model.state_dict(), before.state_dict())


@torch.no_grad()
def test_verify_starts_from_the_numbers_at_export():
    programs = exported(model := Counts())
    model.step(torch.ones(5, 4))
    assert verify(to_tflite(programs)).ok and model.count == 5


@torch.no_grad()
def test_each_export_keeps_its_training_mode():
    model, x = nn.Sequential(nn.BatchNorm1d(4)), torch.randn(6, 4)
    with pytest.warns(UserWarning, match="training mode"):
        learn = export_to_stablehlo(model.train(), (x,))
    edge = to_tflite({"learn": learn, "infer": export_to_stablehlo(model.eval(), (x,))}, verify=True)
    assert not model.training
    for name, mode in (("learn", True), ("infer", False)) * 2:
        torch.testing.assert_close(edge[name](x), model.train(mode)(x))


@pytest.mark.parametrize("change", ["level", "count", "mix.weight"])
@torch.no_grad()
def test_a_change_between_the_exports_is_refused(change):
    model, x = Counts() if change == "count" else Base(), torch.randn(3, 4)
    step = export_to_stablehlo(model.step, (x,))
    if change == "count":
        model.count = 3
    else:
        model.state_dict()[change].add_(1)
    with pytest.raises(CaptureError, match=f"{change} changed between their exports"):
        to_tflite({"step": step, "peek": export_to_stablehlo(model.peek, (x,))})


@torch.no_grad()
def test_two_versions_of_a_model_without_state_stay_apart():
    model, x = Caches(), torch.randn(3, 4)
    programs, wanted = {}, {}
    for name in ("before", "after"):
        model.mix.weight.add_(1)
        programs[name], wanted[name] = (
            export_to_stablehlo(model.peek, (x,)),
            Caches.peek(copy.deepcopy(model), x),
        )
    edge = to_tflite(programs)
    torch.testing.assert_close({name: edge[name](x) for name in programs}, wanted)


class Translator(nn.Module):
    def encode(self, x):
        self.memory = x.mean(0)

    def decode(self, x):
        return x * self.memory

    def keep(self, x):
        self.memory = x


def test_a_method_may_need_what_another_leaves():
    x = torch.randn(3, 4)
    edge = to_tflite(export_methods(Translator(), {"decode": (x,), "encode": (x,)}), verify=True)
    assert edge.verification.ok
    with pytest.raises(hlo_export.InputError, match="memory"):
        edge["decode"](x)
    edge["encode"](x)
    torch.testing.assert_close(edge["decode"](x), x * x.mean(0))


def test_errors_name_the_method():
    x = torch.randn(3, 4)
    with pytest.raises(CaptureError, match=r"in the method 'keep', each call changes memory.*its shape"):
        export_methods(Translator(), {"decode": (x,), "keep": (x,)}, dynamic_shapes={"keep": ({0: ROWS},)})
    with pytest.raises(CaptureError, match="in the method 'peek', the model fails"):
        export_methods(Base(), {"step": (x,), "peek": (x.T,)})
    with pytest.raises(CaptureError, match="Base has no method 'stop'"):
        export_methods(Base(), {"stop": ()})
    with pytest.raises(CaptureError, match="dynamic_shapes must be a dict with some of the keys"):
        export_methods(Base(), {"step": (x,)}, dynamic_shapes={"x": {0: ROWS}})


@pytest.mark.parametrize("first", [torch.ones(4), None], ids=["tensor", "None"])
def test_a_reset_to_a_tensor_that_a_step_would_then_overwrite_is_refused(first):
    class Aliases(Base):
        def step(self, x):
            if self.level is not None:
                self.level += x[0]
                return self.level + self.mix.bias
            return x[0]

        def reset(self):
            self.level = self.mix.bias.data

    (model := Aliases()).level = first
    with pytest.raises(CaptureError, match=r"level.*mix\.bias"):
        export_methods(model, {"step": (torch.ones(1, 4),), "reset": ()})


def test_arguments_by_keyword_and_methods_of_submodules():
    model, x = Base(), torch.randn(3, 4)
    model.mix.register_forward_hook(lambda module, args, result: result + 1)
    programs = export_methods(model, {"mix.forward": (x,), "peek": {"x": x}})
    assert programs["mix.forward"].polymorphic.weights.keys() == {"mix.weight", "mix.bias"}
    torch.testing.assert_close(programs["mix.forward"](x), model.mix(x).detach())
    torch.testing.assert_close(programs["peek"](x), model.peek(x).detach())


def test_verify_finds_a_method_that_misses_what_another_wrote():
    class NoReset(Base):
        def reset(self):
            pass

    edge = to_tflite(exported(NoReset()))
    with pytest.raises(VerificationError, match="right by itself, but not output after step, reset, step"):
        verify(edge, Rebinds())


@pytest.mark.parametrize("kind", ["xla", "explicit", "variables", "narrowed"])
def test_state_can_be_put_back(kind, tmp_path):
    programs, x = exported(Counts()), torch.randn(7, 4)
    if kind == "xla":
        artifact, path, load = programs, tmp_path / "model", hlo_export.load
    else:
        options = {"narrow_64bit": True} if kind == "narrowed" else {"state": kind}
        artifact, path, load = to_tflite(programs, **options), tmp_path / "model.tflite", TFLiteModel.load
    artifact["step"](x)
    saved, wanted = artifact.state, artifact["peek"](x)
    artifact.save(path)
    np.savez(tmp_path / "state.npz", **saved)
    restarted = load(path)
    first = restarted.state
    for wrong, message in [
        ({"level": saved["level"]}, "lacks 'count'"),
        ({**saved, "other": x}, "has 'other'"),
        ({**saved, "count": torch.ones(2)}, r"'count': has shape \[2\]"),
        ({**saved, "count": torch.tensor(1.5)}, "'count': has dtype float32"),
        ({**saved, "count": 3}, "must be a tensor"),
        ([*saved.values()], "must be a dict"),
    ]:
        with pytest.raises(ShapeError, match=message):
            restarted.load_state(wrong)
    torch.testing.assert_close(restarted.state, first)
    restarted.load_state(np.load(tmp_path / "state.npz"))
    restarted.load_state(saved)
    saved["level"].zero_()
    twin = restarted.fresh()
    torch.testing.assert_close(restarted["peek"](x), wanted)
    assert restarted.state["level"].any()
    torch.testing.assert_close(twin.state, first)
    restarted.reset_state()
    torch.testing.assert_close(restarted.state, first)


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "dynamic_int8"},
        {"quantize": "int8"},
        {"quantize": "int8", "state": "variables"},
        {"quantize": "int16", "target": "integer"},
    ],
    ids=lambda options: "-".join(options.values()),
)
def test_a_quantised_file_shares_its_state(options):
    class Wide(Base):
        def __init__(self):
            super().__init__()
            self.mix = nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 4)).eval()

    torch.manual_seed(1)
    samples = {name: [2 * torch.randn(8, 4) for _ in range(6)] for name in ("step", "peek")}
    edge = to_tflite(exported(Wide()), samples=samples, **options)
    assert_follows(edge, Wide(), atol=0.1, rtol=0)
    edge.load_state({"level": torch.full((4,), 0.5)})
    torch.testing.assert_close(edge.state["level"], torch.full((4,), 0.5), atol=1e-3, rtol=0)


def test_variables_are_for_the_cpu():
    with pytest.raises(ExportError, match='the target "gpu" has no variables'):
        to_tflite(exported(Base()), target="gpu", state="variables")


def test_the_drop_in_shares_the_state():
    import hlo_export.edge

    model, eager, x = Counts(), Counts(), torch.randn(4, 4)
    converter = hlo_export.edge.Converter()
    for name in model.methods:
        converter.signature(name, Calls(model, name).eval(), (x,) if name != "reset" else ())
    edge = converter.convert()
    for name in ("step", "peek", "step", "peek", "reset", "peek", "step"):
        if name == "reset":
            edge(signature_name=name), eager.reset()
        else:
            wanted = getattr(eager, name)(x).detach()
            np.testing.assert_allclose(edge(x, signature_name=name), wanted, atol=1e-5)


@pytest.mark.parametrize(
    "as_graphs", [("step", "peek", "reset"), ("peek",), ("step",), ("peek", "step")], ids="-".join
)
def test_exported_programs_share_the_state_too(as_graphs):
    model, programs = Base(), {}
    for name, args in examples(model).items():
        wrapper = Calls(model, name, f"for_{name}").eval()
        programs[name] = (
            export_to_stablehlo(torch.export.export(wrapper, args))
            if name in as_graphs
            else export_to_stablehlo(wrapper, args)
        )
    assert_follows(to_tflite(programs, verify=True), Base(), sizes=[3])


def test_an_exported_program_cannot_follow_a_reset_to_none():
    model, x = ResetsToNone(), torch.randn(3, 4)
    step = export_to_stablehlo(torch.export.export(Calls(model, "step"), (x,)))
    with pytest.raises(CaptureError, match="in ways that an ExportedProgram cannot follow"):
        to_tflite({"step": step, **export_methods(model, {"peek": (x,), "reset": ()})})


def test_the_state_of_a_file_does_not_depend_on_its_first_signature():
    edge = to_tflite(export_methods(Base(), {"mix": (torch.ones(4),), "step": (torch.ones(1, 4),)}))
    edge.load_state({"level": torch.zeros(4)})
    assert not edge["step"].state["level"].any()


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 1)).eval()
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=0.1)

    def accumulate(self, x):
        self.net.train()(x).square().mean().backward()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def predict(self, x):
        return self.net.eval()(x).detach()


def test_what_is_learnt_goes_back_into_the_model():
    model, x = Learner(), torch.randn(6, 4)
    edge = to_tflite(
        export_methods(model, {"accumulate": (x,), "update": (), "predict": (x,)}), state="variables"
    )
    for name in (
        "update",
        "accumulate",
        "accumulate",
        "predict",
        "update",
        "accumulate",
        "update",
        "predict",
    ):
        args = (torch.randn(6, 4),) if name != "update" else ()
        torch.testing.assert_close(edge[name](*args), getattr(model, name)(*args), atol=1e-4, rtol=1e-3)
    restored = Learner()
    restored.load_state_dict(edge.state, strict=False)
    torch.testing.assert_close(restored.predict(x), edge["predict"](x))
