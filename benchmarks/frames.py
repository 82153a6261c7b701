"""The libraries' own preprocessing in a .tflite file, over eager PyTorch's, on one thread. Prints a table."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers
from torch.export import Dim
from torchvision.transforms import v2

import hlo_export
from benchmarks.suppression import seconds

_FRAMES, _ROUNDS = ((480, 640), (1080, 1920)), 15


class _Prepare(torch.nn.Module):
    def __init__(self, prepare: Callable[[torch.Tensor], Any]) -> None:
        super().__init__()
        self.prepare = prepare

    def forward(self, frame: torch.Tensor) -> torch.Tensor:
        return self.prepare(frame.permute(2, 0, 1))


def _cases() -> dict[str, Callable[[torch.Tensor], Any]]:
    vit, detr = transformers.ViTImageProcessor(), transformers.DetrImageProcessor()
    return {
        "ResNet-18's preset, in floats": torchvision.models.ResNet18_Weights.DEFAULT.transforms(),
        "v2's `Resize` and `CenterCrop`": v2.Compose([v2.Resize(256), v2.CenterCrop(224)]),
        "ViT's processor": lambda image: vit(image, return_tensors="pt")["pixel_values"],
        "DETR's processor": lambda image: detr(image, return_tensors="pt")["pixel_values"],
    }


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    frames = [torch.randint(256, (*sides, 3), dtype=torch.uint8) for sides in _FRAMES]
    axes = {0: Dim("height", min=64, max=4096), 1: Dim("width", min=64, max=4096)}
    columns = "".join(f" At {height} x {width} | Over eager |" for height, width in _FRAMES)
    print(f"| Code | Export and convert |{columns}\n" + "|---" * (2 + 2 * len(frames)) + "|")
    for name, prepare in _cases().items():
        model = _Prepare(prepare).eval()
        start = time.perf_counter()
        file = hlo_export.to_tflite(
            hlo_export.export_to_stablehlo(model, (frames[0],), dynamic_shapes=(axes,))
        )
        cells = [name, f"{time.perf_counter() - start:.1f} s"]
        for frame in frames:
            torch.testing.assert_close(file(frame), model(frame), rtol=0, atol=0.02)
            orders = ((model, file)[:: (-1) ** turn] for turn in range(_ROUNDS))
            rounds = [{run: seconds(run, [frame]) for run in order} for order in orders]
            ratio = statistics.median(times[file] / times[model] for times in rounds)
            cells += [f"{statistics.median(times[file] for times in rounds) * 1e3:.1f} ms", f"{ratio:.2f}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
