"""NumPy on sizes stays dynamic, on ranges that are too wide for a path for each size."""

import warnings

import numpy as np
import pytest
import torch
from torch.export import Dim

from hlo_export import SizeLimitWarning
from tests.harness import Case, check, f32

H, W = Dim("h", min=2, max=600), Dim("w", min=2, max=700)
PLACES = [{"h": h, "w": w} for h, w in ((2, 700), (600, 2), (35, 45), (25, 5))]


def sinusoids(x):
    table = np.zeros((len(x), 6))
    angles = np.arange(len(x))[:, None] / np.power(100, np.arange(3) / 3)
    table[:, 0::2], table[:, 1::2] = np.sin(angles), np.cos(angles)
    return torch.tensor(table, dtype=torch.float32)


def grid(x):
    across, down = np.meshgrid(np.linspace(-1, 1, x.shape[1]), np.linspace(0, 1, len(x), endpoint=False))
    return torch.from_numpy(np.stack([across, down], axis=-1)).float()


def rounded_up(x):
    rows, columns = np.ceil(np.array(x.shape) / 32).astype(int) * 32
    return torch.nn.functional.pad(x, (0, columns - x.shape[1], 0, rows - len(x)))


def in_place(x):
    ramp = np.arange(len(x), dtype=np.float32)
    shared = torch.from_numpy(ramp)
    ramp /= 4
    ramp[0] = 7
    return shared


FUNCTIONS = {
    "arange": lambda x: x + torch.from_numpy(np.arange(x.size(1))).float(),
    "arange-backwards": lambda x: x[np.arange(len(x) - 1, -1, -2)],
    "arange-of-floats": lambda x: torch.tensor(np.arange(0.5, len(x), 1.5)).float(),
    "round": lambda x: x[:, : int(np.round(x.size(1) * 0.3))],
    "round-to-digits": lambda x: x * np.round(len(x) / 7, 2) + np.around(len(x), -1),
    "pythons-round": lambda x: x * round(len(x), -1) + round(len(x) / 7, 1),
    "product": lambda x: x.reshape(np.prod(x.shape)) / np.prod(x.shape).item(),
    "product-of-a-type": lambda x: x.flatten()[: int(np.prod(x.shape, dtype=np.int64) * 10 / 100)],
    "append": lambda x: torch.from_numpy(
        np.append(np.zeros((0, 2), np.float32), np.column_stack([np.arange(len(x)), np.ones(len(x))]), axis=0)
    ).float(),
    "append-flat": lambda x: torch.from_numpy(np.append(np.dstack([np.arange(len(x))] * 2), 0.5)).float(),
    "extreme": lambda x: x[: np.min(x.shape)] * np.clip(len(x), 5, 40) * np.abs(len(x) - 30),
    "casts": lambda x: x[: np.int32(len(x) / 2)] * np.float32(len(x)),
    "shape": lambda x: x.new_ones(tuple(np.array(x.shape) // 2)) * np.array(x.shape).max(),
    "shape-as-a-list": lambda x: x.reshape((np.asarray(x.shape)[[1, 0]]).tolist()),
    "ones": lambda x: x + torch.tensor(np.ones((x.size(0), 1))).float(),
    "mask": lambda x: torch.from_numpy(np.triu(np.ones(x.shape, dtype=np.uint8), k=1)) == 0,
    "eye": lambda x: x * torch.as_tensor(np.eye(*x.shape, dtype=np.float32)),
    "tile": lambda x: torch.from_numpy(np.tile(np.arange(len(x)), (2, 1)).T.repeat(2, axis=0)),
    "legacy": lambda x: torch.FloatTensor(np.arange(len(x))) / torch.Tensor([len(x)]),
    "sinusoids": sinusoids,
    "grid": grid,
    "rounded-up": rounded_up,
    "in-place": in_place,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=list(FUNCTIONS))
def test_a_wide_range_is_served(function):
    with warnings.catch_warnings():
        warnings.simplefilter("error", SizeLimitWarning)
        check(Case(function, f32(H, W)), "tflite", PLACES)


def test_any_other_function_gets_a_real_array_for_each_size():
    def window(x):
        ramp = np.arange(len(x))
        return x * torch.from_numpy(np.interp(ramp, [0, 3], [1, 2]) + ramp[::-1]).float()

    check(Case(window, f32(Dim("n", min=1, max=5))))
