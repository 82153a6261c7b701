import pytest

from shape_inference import DimRange, Requirement, SizeEnv, all_of, any_of, eq, le, mod, ne, symbol
from shape_inference.settlement import Settlement

M, N = symbol("m"), symbol("n")
FAR = 10**6


def settled(condition, most=None, unnamed=()):
    dims = [DimRange("m", 1, most, 8), DimRange("n", 1, most, 8)]
    return Settlement(SizeEnv(dims, [Requirement(condition)]), unnamed).run()


def test_a_bound_narrows_the_range():
    result = settled(all_of(le(3, N), le(N, 50)))
    assert result.sizes.dims["n"].span == (3, 50)
    assert not result.sizes.requirements and not result.refusals


def test_a_declared_max_is_not_lowered_in_silence():
    assert [each.condition for each in settled(le(N, 50), most=99).refusals] == [le(N, 50)]


def test_a_multiple_becomes_a_step():
    result = settled(eq(mod(N, 4), 0), most=99)
    assert result.replaced == {"n": 4 * symbol("n_steps")}
    assert result.sizes.dims["n_steps"].span == (1, 24)
    assert result.refusals


@pytest.mark.parametrize(("condition", "value"), [(eq(N, 8), 8), (eq(N, M), M)])
def test_a_dim_without_a_name_is_fitted_to_the_model(condition, value):
    result = settled(condition, unnamed=["n"])
    assert result.replaced == {"n": value}
    assert not result.refusals


@pytest.mark.parametrize(
    "condition",
    [
        ne(N, 5),
        ne(N, FAR),
        any_of(eq(N, 8), le(FAR, N)),
        any_of(le(N, 50), le(FAR, N)),
        any_of(eq(mod(N, 4), 0), eq(N, FAR + 1)),
    ],
)
def test_what_is_no_range_or_step_stays_a_requirement(condition):
    result = settled(condition)
    assert [each.condition for each in result.sizes.requirements] == [condition]
    assert result.sizes.dims["n"].max is None
    assert not result.replaced and not result.refusals
