"""Sizes where PyTorch's schemas have plain numbers. The ranges are too wide for a path each."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.harness import Case, check, check_every_size, f32

pytestmark = pytest.mark.filterwarnings("ignore:torch.range", "error::hlo_export.SizeLimitWarning")
N, M = Dim("n", min=4, max=1200), Dim("m", min=4, max=1200)
PLACES = ["min", "untraced", {"n": 29, "m": 49}]
KERNEL = torch.linspace(-1, 1, 18).view(2, 1, 3, 3)


def there_and_back(x, n, m):
    spectrum = torch.stft(x, 4, 2, window=torch.ones(4), return_complex=True)
    return torch.istft(spectrum, 4, 2, window=torch.ones(4), length=m)


def patches_and_back(x, n, m):
    window = {"kernel_size": (n // 2, 2), "stride": (n // 4, 1), "padding": 1}
    return F.fold(F.unfold(x[None, None], **window), (n, m), **window)


# Each takes a matrix and its two sizes.
FUNCTIONS = {
    "legacy": lambda x, n, m: (
        torch.FloatTensor(n, m).zero_() + x.new(m).fill_(2) + torch.ByteTensor(n, 1).fill_(1)
    ),
    "legacy_values": lambda x, n, m: x.new([n, m]) + x.new(x.shape).zero_()[0, :2] + x.new([1, 2]),
    "byte_mask": lambda x, n, m: x[:, (x[0] > 0).byte()].sum(1),
    "lp_pool": lambda x, n, m: F.lp_pool2d(x[None], 2, (n, m // 2)),
    "pool_indices": lambda x, n, m: F.max_pool2d(x[None], (n // 2, m // 2), return_indices=True),
    "pool_of_torch": lambda x, n, m: torch.max_pool1d(x, m) + torch.avg_pool1d(x, kernel_size=m),
    "pool_dilation": lambda x, n, m: F.max_pool1d(x, 2, 1, 0, m // 2),
    "adaptive_pool": lambda x, n, m: F.adaptive_max_pool2d(x[None], (n // 2, None)),
    "area": lambda x, n, m: F.interpolate(x[None], size=m // 2, mode="area"),
    "patches": patches_and_back,
    "diagonals": lambda x, n, m: (x.diag(m // 2), x[0].diag(-n), torch.linalg.diagonal(x, offset=m // 2)),
    "triangle": lambda x, n, m: torch.triu_indices(n, n, 1),
    "pairs": lambda x, n, m: torch.combinations(x[0]),
    "range": lambda x, n, m: (
        torch.range(1, m),
        torch.range(n, 0, -2),
        torch.range(0, m, 0.5),
        torch.range(1, 3),
    ),
    "arange": lambda x, n, m: (torch.arange(0, float(m)), torch.arange(-m / 2, m / 2)),
    "arange_that_rounds": lambda x, n, m: (torch.arange(0, 1, 1 / m), torch.arange(0, m, 0.1)),
    "linspace": lambda x, n, m: torch.linspace(-1 / n, 1, steps=m, device="cpu"),
    "windows": lambda x, n, m: (
        torch.kaiser_window(m) + torch.hamming_window(m, False, 0.6) + torch.hann_window(m)
    ),
    "frequencies": lambda x, n, m: torch.fft.fftfreq(4, d=1 / n),
    "istft": there_and_back,
    "groups": lambda x, n, m: F.group_norm(x[None], n, eps=1 / m),
    "shuffle": lambda x, n, m: F.pixel_shuffle((x[0, :, None] * x[1]).reshape(1, -1, 1, 1), m),
    "histc": lambda x, n, m: torch.histc(x, bins=m, min=-3, max=3),
    "vander": lambda x, n, m: torch.vander(x[0].tanh(), N=n),
    "splits": lambda x, n, m: (*x.hsplit([m // 2]), *x.vsplit([1, -n // 4]), *x.tensor_split([m, 2], 1)[::2]),
    "statistics": lambda x, n, m: (
        x.quantile(1 / m, 1) + x.var(1, correction=m // 2) + x.norm(1 + 1 / m, dim=1)
    ),
    "close": lambda x, n, m: x.isclose(x * 0, atol=4 / m),
    "losses": lambda x, n, m: (
        F.huber_loss(x, -x, delta=4 / m) + F.cross_entropy(x, x.argmax(1), label_smoothing=1 / m)
    ),
    "margins": lambda x, n, m: (
        F.hinge_embedding_loss(x, x.sign(), 1 / m) + F.margin_ranking_loss(x, -x, x.sign(), 1 / m)
    ),
    "trapz": lambda x, n, m: torch.trapz(x, dx=1 / m),
    "not_a_number": lambda x, n, m: x.log().nan_to_num(nan=n),
    "random": lambda x, n, m: (
        (torch.empty_like(x).uniform_(n, n + m) >= n) & (x.long().random_(n, 2 * n) >= n)
    ),
    "dropout": lambda x, n, m: F.dropout(x, m / m) + F.dropout(x, 1 / m, training=False),
    "stride": lambda x, n, m: F.conv2d(x[None, None], KERNEL, stride=(n // 4, m // 4)),
    "dilation": lambda x, n, m: F.conv2d(x[None, None], KERNEL, dilation=n // 4, padding=n // 4),
    "kernel_for_each_group": lambda x, n, m: F.conv1d(x[None], x[:, None, : m // 2], groups=n),
}


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_size_stays_dynamic(name):
    check(Case(lambda x: FUNCTIONS[name](x, *x.shape), f32(N, M), atol=1e-4, rtol=1e-4), "tflite", PLACES)


@pytest.mark.parametrize("function", [torch.tril_indices, torch.triu_indices])
def test_indices_of_each_triangle(function):
    sizes = [Dim(name, min=1, max=most) for name, most in (("rows", 3), ("columns", 3), ("shift", 9))]
    check_every_size(Case(lambda x: function(*x.shape[:2], x.shape[2] - 5), f32(*sizes)), "tflite")
