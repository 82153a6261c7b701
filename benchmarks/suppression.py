"""NMS on 5,000 boxes in a .tflite file, over torchvision's, on one thread. Prints a Markdown table."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch.export import Dim

import hlo_export
from hlo_export.tflite import LateShapeWarning

_BOXES, _ROUNDS = 5000, 15


class _Suppression(torch.nn.Module):
    def forward(self, boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torchvision.ops.nms(boxes, scores, 0.5)


def seconds(run: Callable[..., Any], inputs: Any) -> float:
    start = time.perf_counter()
    run(*inputs)
    return time.perf_counter() - start


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", LateShapeWarning)
    model, axes = _Suppression().eval(), {0: Dim("boxes", min=1, max=_BOXES)}
    example = torch.rand(9, 4), torch.rand(9)
    program = hlo_export.export_to_stablehlo(model, example, dynamic_shapes=(axes, axes))
    files = [hlo_export.to_tflite(program, fixed_size=each) for each in (False, None)]
    print("| Boxes kept | torchvision | With `fixed_size=False` | By default |\n" + "|---" * 4 + "|")
    for spread in (0.2, 2, 20):  # of the corners, in sides of a box
        corners = torch.rand(_BOXES, 2) * spread
        inputs = torch.cat([corners, corners + 0.2 + torch.rand(_BOXES, 2)], 1), torch.rand(_BOXES)
        kept = model(*inputs)
        assert all(torch.equal(file(*inputs), kept) for file in files)
        rounds = [
            {run: seconds(run, inputs) for run in (model, *files)[:: (-1) ** turn]} for turn in range(_ROUNDS)
        ]
        ratios = [statistics.median(times[file] / times[model] for times in rounds) for file in files]
        theirs = statistics.median(times[model] for times in rounds)
        print(f"| {len(kept)} | {theirs * 1e3:.1f} ms | {ratios[0]:.2f} | {ratios[1]:.2f} |")


if __name__ == "__main__":
    main()
