import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from hlo_export import export_to_stablehlo, to_tflite

# Each is the function, the shape of its kernel, and its options.
LAYERS = {
    "same": (F.conv2d, (16, 16, 3, 3), {"padding": 1}),
    "valid-and-wider": (F.conv2d, (36, 16, 2, 3), {}),
    "pointwise": (F.conv2d, (12, 16, 1, 1), {}),
    "shortcut": (F.conv2d, (12, 16, 1, 1), {"stride": 2}),
    "stem": (F.conv2d, (20, 16, 7, 7), {"stride": 2, "padding": 3}),
    "uneven": (F.conv2d, (20, 16, 3, 2), {"stride": (3, 2), "padding": (0, 2), "dilation": (2, 1)}),
    "dilated": (F.conv2d, (8, 16, 3, 3), {"padding": 4, "dilation": 2}),
    "patches": (F.conv2d, (8, 16, 4, 4), {"stride": 4}),
    "depthwise": (F.conv2d, (16, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 16}),
    "grouped": (F.conv2d, (24, 8, 3, 3), {"padding": 1, "groups": 2}),
    "signal": (F.conv1d, (12, 16, 5), {"stride": 2, "padding": 1}),
    "volume": (F.conv3d, (8, 16, 2, 3, 3), {"padding": 1}),
    "transposed": (F.conv_transpose2d, (16, 12, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    "transposed-with-gaps": (F.conv_transpose1d, (16, 12, 2), {"stride": 4, "dilation": 2}),
}


class Differentiated(torch.nn.Module):
    def __init__(self, function, options):
        super().__init__()
        self.function, self.options = function, options

    def forward(self, x, kernel):
        given = [each.detach().requires_grad_() for each in (x, kernel)]
        y = self.function(*given, **self.options)
        return y.detach(), *torch.autograd.grad(y.sin().sum(), given)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("is_dynamic", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_a_convolution_and_its_gradients_with_a_kernel_that_is_an_input(name, is_dynamic):
    function, shape, options = LAYERS[name]
    model, kernel, rank = Differentiated(function, options), torch.randn(shape) / 8, len(shape) - 2
    sizes = [(2, 12, 13, 7), (1, 5, 5, 5), (3, 16, 16, 16), (3, 6, 11, 8)][: 4 if is_dynamic else 1]
    images = [torch.randn(batch, 16, *sides[:rank]) for batch, *sides in sizes]
    axes = {0: Dim("batch", min=1, max=3)} | {2 + i: Dim(f"side{i}", min=5, max=16) for i in range(rank)}
    program = export_to_stablehlo(
        model, (images[0], kernel), dynamic_shapes=(axes if is_dynamic else None, None)
    )
    edge = to_tflite(program)
    for x in images:
        for ours, wanted in zip(edge(x, kernel), model(x, kernel), strict=True):
            torch.testing.assert_close(ours, wanted, rtol=0, atol=1e-5 * float(wanted.abs().max()))
