"""`torch.vmap` and `flex_attention`."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from hlo_export.capture.tracing.internals import lookups_by_index
from tests.harness import BATCH, Case, check, f32, i64

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")
TOKENS, KEYS = Dim("tokens", min=1, max=300), Dim("keys", min=2, max=300)
SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.0])


def mask_by_lookups(groups):
    def is_seen(batch, query, key):
        return (key <= query) | (groups[batch, query] == groups[batch, key])

    for axes in (None, None, 0), (None, 0, None), (0, None, None):
        is_seen = torch.vmap(is_seen, axes)
    with lookups_by_index():
        return is_seen(torch.arange(len(groups)), *[torch.arange(groups.shape[1])] * 2)


def in_a_window(query, key):
    length = query.shape[2]
    mask = create_block_mask(lambda b, h, i, j: (j < i) & (i - j < 4), None, None, length, length, "cpu")
    return flex_attention(query, key, key.flip(3), block_mask=mask, enable_gqa=True)


def within_documents(query, documents):
    batch, _, length, _ = query.shape
    mask = create_block_mask(
        lambda b, h, i, j: (documents[b, i] == documents[b, j]) & (i > 0), batch, None, length, length, "cpu"
    )
    return flex_attention(query, query, query, lambda score, *_: 3 * (score / 3).tanh(), mask, scale=0.3)


def with_slopes(query, key):
    return flex_attention(
        query, key, key, lambda s, b, h, i, j: s - SLOPES[h] * (i - j).abs(), return_lse=True
    )


def layers(x):
    kernel = SLOPES.outer(SLOPES + 1)[..., None].expand(4, 4, 3)
    return F.group_norm(F.conv1d(F.conv1d(x, kernel, SLOPES, padding=1)[None], kernel, padding=1), 2, eps=0.1)


def joined(x, y):
    return torch.cat([y, x, y]), torch.stack([x, -x], -2)


CASES = {
    "mask_by_lookups": Case(mask_by_lookups, i64(BATCH, TOKENS, high=3)),
    "numbers": Case(
        lambda x: torch.vmap(torch.vmap(lambda a, b: a * b + 1, (None, 0)), (0, None))(x, x), f32(TOKENS)
    ),
    "scalar_index": Case(
        lambda x, i: torch.vmap(lambda row, j: row[j])(x, i), f32(TOKENS, KEYS), i64(TOKENS, high=2)
    ),
    "layers": Case(lambda x: torch.vmap(lambda a: F.layer_norm(a, [4]) @ SLOPES)(x), f32(BATCH, TOKENS, 4)),
    "nested_layers": Case(lambda x: torch.vmap(torch.vmap(layers), 1)(x), f32(BATCH, KEYS, 4, TOKENS)),
    "joined": Case(lambda x, y: torch.vmap(joined, (0, None))(x, y), f32(BATCH, TOKENS, 4), f32(KEYS, 4)),
    "window": Case(in_a_window, f32(1, 4, TOKENS, 16), f32(1, 2, TOKENS, 16)),
    "documents": Case(within_documents, f32(BATCH, 2, TOKENS, 16), i64(BATCH, TOKENS, high=3)),
    "slopes": Case(with_slopes, f32(BATCH, 4, TOKENS, 16), f32(BATCH, 4, KEYS, 16)),
}


@pytest.mark.sampled
@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    with torch.compiler.set_stance("force_eager"):
        check(CASES[name], "tflite")
