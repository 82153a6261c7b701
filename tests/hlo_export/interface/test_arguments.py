"""A call is matched to the export's arguments as Python would match it to the model's, or is refused."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import hlo_export
from hlo_export import ShapeError, export_to_stablehlo
from tests.harness import Function

ONES = torch.ones(2)


def in_each_form(model, *args, **kwargs):
    program = export_to_stablehlo(model, args, kwargs, verify=True)
    return program, hlo_export.load(program.bytecode()), hlo_export.to_tflite(program)


class Scale(nn.Module):
    def forward(self, x, scale=1.0, dtype=torch.float32, **more):
        return (x * scale + more.get("shift", 0)).to(dtype)


@pytest.mark.parametrize("given", [{"scale": 3.0}, {"shift": 2}, {"dtype": torch.int32}])
def test_an_argument_that_overrode_a_default_cannot_be_left_out(given):
    for run in in_each_form(Scale(), ONES, **given):
        assert torch.equal(run(ONES, **given), Scale()(ONES, **given))
        with pytest.raises(ShapeError, match=f"'{min(given)}' is missing"):
            run(ONES)


def test_an_argument_at_its_default_can():
    for run in in_each_form(Scale(), ONES, scale=1.0, dtype=torch.float32):
        assert torch.equal(run(ONES), ONES)


def test_an_int_stands_for_a_float_only_where_no_dtype_shows_it():
    model = Function(torch.mul)
    assert export_to_stablehlo(model, (ONES, 2.0))(ONES, 2).tolist() == [2, 2]
    for fixed, given in ((2, 2.0), (2.0, 2), (1, True)):
        with pytest.raises(ShapeError, match="was fixed to"):
            export_to_stablehlo(model, (ONES.long(), fixed))(ONES.long(), given)


@dataclasses.dataclass
class Batch:
    plus: torch.Tensor | None = None
    minus: torch.Tensor | None = None


torch.export.register_dataclass(Batch)


def test_fields_are_matched_by_name():
    for run in in_each_form(Function(lambda b: -b.minus if b.plus is None else b.plus), Batch(plus=ONES)):
        assert torch.equal(run(Batch(plus=ONES)), ONES)
        with pytest.raises(ShapeError, match=r"\['plus'\], but has \['minus'\]"):
            run(Batch(minus=ONES))


def test_a_named_tuple_in_another_order_is_ambiguous():
    pair, swapped = (collections.namedtuple("Pair", fields) for fields in ("a b", "b a"))
    program = export_to_stablehlo(Function(lambda p: p.a - p[1]), (pair(ONES, ONES),))
    assert program((3 * ONES, ONES)).tolist() == [2, 2]
    with pytest.raises(ShapeError, match="must have the keys"):
        program(swapped(ONES, ONES))


class Cache:
    def __init__(self, keys, step):
        self.keys, self.step = keys, step


pytree.register_pytree_node(
    Cache, lambda cache: ([cache.keys], (cache.step,)), lambda children, context: Cache(*children, *context)
)


def test_a_registered_class_goes_in_and_comes_out_as_itself():
    model = Function(lambda cache: Cache(cache.keys + cache.step, cache.step))
    for run in in_each_form(model, Cache(ONES, 2)):
        result = run(run(Cache(ONES, 2)))
        assert (type(result), result.keys.tolist(), result.step) == (Cache, [5, 5], 2)
        with pytest.raises(ShapeError, match=r"was exported with \(2,\)"):
            run(Cache(ONES, 3))


def test_entries_that_are_set_later_keep_their_places_in_a_result():
    outputs = pytest.importorskip("transformers.modeling_outputs")

    def model(x):
        result = outputs.BaseModelOutputWithPooling(last_hidden_state=x, hidden_states=(x + 1,))
        result.pooler_output = x + 2
        result["extra"] = x + 3
        return result

    for run in in_each_form(Function(model), ONES):
        got, wanted = run(ONES), model(ONES)
        assert type(got) is type(wanted)
        torch.testing.assert_close(got.to_tuple(), wanted.to_tuple())


def test_verify_takes_a_class_whose_context_is_an_object():
    assert in_each_form(Function(lambda cache: cache.step(cache.keys)), Cache(ONES, torch.sin))[
        0
    ].verification.ok


def test_a_changed_input_may_not_share_memory_with_another():
    for run in in_each_form(Function(lambda x, y: x.add_(1) + y), ONES.clone(), ONES.clone()):
        both = torch.ones(4)
        with pytest.raises(ShapeError, match="shares memory"):
            run(both[:2], both[1:3].numpy())
        assert run(both[::2], both[1::2]).tolist() == [3, 3] and both.tolist() == [2, 1, 2, 1]


def test_a_dynamic_int_does_not_follow_the_default_dtype():
    program = export_to_stablehlo(Function(torch.mul), (ONES, 3), dynamic_shapes=((None, Dim("n", min=1)),))
    torch.set_default_dtype(torch.float64)
    try:
        assert program(ONES, 4).tolist() == [4, 4]
    finally:
        torch.set_default_dtype(torch.float32)


def test_shared_memory_is_found_without_a_copy():
    """A lazy conjugate needs a copy to become an array, as a tensor on a GPU does."""
    x = torch.ones(8, dtype=torch.complex64)
    program = hlo_export.export_to_stablehlo(
        Function(lambda a, b: a.add_(1) + b), (x[:4].clone(), x[4:].clone())
    )
    assert program(x[::2], x[1::2].conj()).tolist() == [3] * 4
    with pytest.raises(hlo_export.ShapeError, match="shares memory"):
        program(x[:4], x[3:7].conj())
