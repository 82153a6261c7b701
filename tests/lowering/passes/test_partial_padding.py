"""`fixed_size=True`: sizes that depend on values are padded, and the others stay symbolic."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from hlo_export import ExportError, TFLiteModel, to_tflite
from shape_inference import DimRange, SizeEnv, evaluate, maximum, minimum, symbol
from shape_inference.ceilings import Ceilings
from tests.harness import SEQ, Case, assert_matches, bare_litert, boolean, f32
from tests.lowering.passes.test_padding import STEPS, A, B, C

pytestmark = pytest.mark.filterwarnings("error::hlo_export.tflite.LateShapeWarning")
ROWS = Dim("rows", min=1, max=40)


def best_rows(x):
    chosen = x[x[:, 0] > 0]
    return {"rows": chosen[chosen[:, 1].argsort(descending=True)[:5]], "total": chosen.sum()}


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_random_chains_never_read_the_padding(seed):
    rng = random.Random(seed)
    names, axis = [list(STEPS)[seed], *rng.sample(list(STEPS), 2)], seed % 3
    least = (A, B, C)[axis].min

    def chain(x, keep):
        places = keep.nonzero()[:, 0]
        torch._check(places.shape[0] >= least)
        x = x.index_select(axis, places)
        for name in names:
            x = STEPS[name](x)
        return x

    edge = to_tflite(
        Case(chain, f32(A, B, C), boolean((A, B, C)[axis], make=torch.ones)).export(), fixed_size=True
    )
    for shape in [(1, 3, 3), (8, 8, 8), (5, 8, 6)]:
        x, size = torch.randn(shape), shape[axis]
        keep = torch.randperm(size) < rng.randint(least, size)
        x.movedim(axis, 0)[~keep] = torch.nan
        torch.testing.assert_close(
            edge(x, keep), chain(x, keep), rtol=1e-3, atol=1e-4, msg=f"{names} {shape}"
        )


@pytest.mark.parametrize("runtime", bare_litert.RUNTIMES)
def test_the_bare_runtime_gets_zeros_beyond_a_count(runtime, tmp_path):
    edge = to_tflite(Case(best_rows, f32(ROWS, 2)).export(), fixed_size=True)
    edge.save(path := tmp_path / "model.tflite")
    assert edge.report().late_shape is None
    assert [x.name for x in bare_litert.tables(path).signatureDefs[0].outputs] == [
        b"rows",
        b"total",
        b"rows_count",
    ]
    run = bare_litert.RUNTIMES[runtime](path)
    for x in (torch.randn(40, 2), torch.randn(3, 2), -torch.rand(9, 2), torch.rand(1, 2)):
        (rows, total, count), wanted = map(torch.as_tensor, run([x.numpy()])), best_rows(x)
        assert count.tolist() == [len(wanted["rows"])]
        assert_matches([rows, total], [F.pad(wanted["rows"], (0, 0, 0, 5 - count)), wanted["total"]])


def test_the_bound_follows_the_input_even_without_a_max(tmp_path):
    def pairs(x):
        return x[x > 0][:, None] * x[x < -1]

    to_tflite(Case(pairs, f32(Dim("n", min=1))).export(), fixed_size=True).save(path := tmp_path / "m.tflite")
    x = torch.randn(50)
    padded, counts = bare_litert.compiled(path)([x.numpy()])
    assert padded.shape == (50, 50) and tuple(counts) == pairs(x).shape
    assert_matches(TFLiteModel.load(path)(x), pairs(x))


def test_layers_on_chosen_rows_keep_their_kernels():
    def head(x):
        return F.gelu(F.max_pool2d(x[x[:, 0, 0, 0] > 0], 2)).softmax(1)

    edge = to_tflite(Case(head, f32(ROWS, 3, 4, SEQ)).export(), fixed_size=True, verify=True)
    assert {"MAX_POOL_2D", "GELU", "SOFTMAX"} <= edge.report().ops.keys()


def test_chosen_channels_that_must_fit_a_weight():
    slopes, kernel = torch.randn(4), torch.randn(4, 2, 2)

    def head(x):
        chosen = x[:, x[0, :, 0] >= x[0, :, 0].topk(4).values[-1]]
        return F.prelu(chosen, slopes), F.conv_transpose1d(chosen, kernel, stride=2, groups=2)

    case = Case(head, f32(2, SEQ, 3))
    (x,) = case.inputs_at("untraced")
    for fixed_size in (None, True):  # by default, its static outputs are not padded
        assert_matches(to_tflite(case.export(), fixed_size=fixed_size)(x), head(x))


def test_a_size_without_a_bound_is_refused():
    program = Case(lambda n: torch.arange(n.sum().long().abs().item()), f32(SEQ)).export()
    with pytest.raises(ExportError, match=r"(?s)has no bound.*test_partial_padding.py.*torch._check"):
        to_tflite(program, fixed_size=True)


def test_a_file_without_counts_is_unchanged():
    program = Case(lambda x: x.softmax(0), f32(SEQ)).export()
    assert bytes(to_tflite(program, fixed_size=True).file.contents()) == bytes(
        to_tflite(program).file.contents()
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_ceiling_holds_at_every_value(seed):
    rng, (n, a, b) = random.Random(seed), map(symbol, "nab")
    env = SizeEnv([DimRange("n", 1, 6, 3), DimRange("a", 0, 6, None, n), DimRange("b", 0, 12, None, 2 * a)])
    steps = [
        maximum,
        minimum,
        lambda x, y: x + y,
        lambda x, y: x - y,
        lambda x, y: x * y,
        lambda x, y: x // 2,
    ]

    def size(depth):
        return rng.choice(steps)(size(depth - 1), size(depth - 1)) if depth else rng.choice([n, a, b, 3])

    for each in (env.simplify(size(3)) for _ in range(5)):
        ceiling = Ceilings(env, {"a", "b"}).of(each)
        for point in (
            {"n": i, "a": j, "b": k} for i in range(1, 7) for j in range(i + 1) for k in range(2 * j + 1)
        ):
            assert evaluate(each, point) <= evaluate(ceiling, {"n": point["n"]})
