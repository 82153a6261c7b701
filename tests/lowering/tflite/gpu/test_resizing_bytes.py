"""Resizing uint8 pictures where 64-bit integers are narrowed."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from hlo_export import export_to_stablehlo, to_tflite


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_the_weights_of_a_long_side_do_not_overflow(mode, antialias):
    def resize(x):
        return F.interpolate(x, (4, 600), mode=mode, antialias=antialias)

    frames = [torch.randint(256, (1, 3, 4, width), dtype=torch.uint8) for width in (37, 641, 2048)]
    program = export_to_stablehlo(resize, (frames[0],), dynamic_shapes=({3: Dim("w", min=8, max=2048)},))
    edge = to_tflite(program, target="web", buckets={"w": [2048]})
    for frame in frames:
        torch.testing.assert_close(edge(frame), resize(frame), rtol=0, atol=1)
