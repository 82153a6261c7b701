"""A training step on the stock LiteRT interpreter beside eager PyTorch, on one thread."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import peft
import timm
import torch
import torch.nn.functional as F
import transformers
from torch.export import Dim

import hlo_export
from benchmarks.tflite_timing import print_table

BATCH = Dim("batch", min=1, max=32)
Batch = tuple[torch.Tensor, ...]


class Learner(torch.nn.Module):
    def __init__(self, net: torch.nn.Module, kind: Any, **settings: float) -> None:
        super().__init__()
        self.net = net
        self.optimizer = kind([each for each in net.parameters() if each.requires_grad], **settings)

    def forward(self, labels: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        self.optimizer.zero_grad()
        scores = self.net(*inputs)
        loss = F.cross_entropy(getattr(scores, "logits", scores), labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def resnet(trained: Sequence[str] = ("",)) -> tuple[Learner, Batch, Any]:
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).eval().requires_grad_(False)
    for name in trained:
        net.get_submodule(name).train().requires_grad_(True)
    images = {0: BATCH, 2: Dim("height", min=64, max=320), 3: Dim("width", min=64, max=320)}
    batch = torch.randint(10, (8,)), torch.randn(8, 3, 224, 224)
    return Learner(net, torch.optim.SGD, lr=1e-3, momentum=0.9), batch, ({0: BATCH}, (images,))


def minilm(dropout: bool = False) -> tuple[Learner, Batch, Any]:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    net = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])
    tokens = {0: BATCH, 1: Dim("tokens", min=2, max=256)}
    batch = (
        torch.randint(2, (8,)),
        torch.randint(1000, 20000, (8, 128)),
        torch.ones(8, 128, dtype=torch.int64),
    )
    learner = Learner(peft.get_peft_model(net, adapters).train(dropout), torch.optim.AdamW, lr=1e-4)
    return learner, batch, ({0: BATCH}, (tokens, tokens))


def tiny() -> tuple[Learner, Batch]:
    """A step that only makes a runtime load its code."""
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten())
    return Learner(net, torch.optim.AdamW), (torch.zeros(2, dtype=torch.int64), torch.randn(2, 3, 4, 4))


CASES: dict[str, Callable[[], tuple[Learner, Batch, Any]]] = {
    "ResNet-18, every layer": resnet,
    "ResNet-18, last block and head": lambda: resnet(["layer4", "fc"]),
    "MiniLM with LoRA": minilm,
    "MiniLM with LoRA and dropout": lambda: minilm(dropout=True),
}


def seconds(step: Callable[..., Any], batch: Batch) -> float:
    """The CPU time of one thread is its latency, whatever else the machine runs."""
    start = time.process_time()
    step(*batch)
    return time.process_time() - start


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def print_peak_memory(case: str, folder: Path, in_pytorch: bool) -> None:
    """Load the model in this new process, and take three steps. What the libraries take does not count."""
    batch, load = torch.load(folder / "batch.pt"), hlo_export.TFLiteModel.load
    transformers.BertModel  # noqa: B018  (it is imported on demand)
    learner, example = tiny()
    for step in (learner, load(folder / "tiny.tflite")):
        step(*example)
    Path("/proc/self/clear_refs").write_text("5")  # which starts the peak afresh
    before = megabytes("VmRSS")
    step = CASES[case]()[0] if in_pytorch else load(folder / "step.tflite")
    for _ in range(3):
        step(*batch)
    print(megabytes("VmHWM") - before)


def peak_memory(case: str, folder: Path, runtime: str) -> float:
    command = [sys.executable, "-m", "benchmarks.training", case, "--memory", runtime, str(folder)]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1])


def measure(case: str, folder: Path, rounds: int) -> list[str]:
    learner, batch, shapes = CASES[case]()
    start = time.process_time()
    program = hlo_export.export_to_stablehlo(learner, batch, dynamic_shapes=shapes)
    hlo_export.to_tflite(program, state="variables").save(folder / "step.tflite")
    conversion = time.process_time() - start
    torch.save(batch, folder / "batch.pt")
    edge = hlo_export.TFLiteModel.load(folder / "step.tflite")
    gap = max(abs(float(edge(*batch) - learner(*batch))) for _ in range(2))
    times = [{step: seconds(step, batch) for step in (edge, learner)[:: (-1) ** i]} for i in range(rounds)]
    ours, eager = (statistics.median(each[step] for each in times) for step in (edge, learner))
    ratio = statistics.median(each[edge] / each[learner] for each in times)
    memory = [f"{peak_memory(case, folder, runtime):.0f}" for runtime in ("litert", "pytorch")]
    timing = [f"{1000 * ours:.0f}", f"{1000 * eager:.0f}", f"{ratio:.2f}"]
    return [case, *timing, *memory, f"{gap:.0e}", f"{conversion:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of: {'; '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--memory", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if options.memory:
        runtime, folder = options.memory
        print_peak_memory(options.cases[0], Path(folder), in_pytorch=runtime == "pytorch")
        return
    with tempfile.TemporaryDirectory() as folder:
        hlo_export.to_tflite(hlo_export.export_to_stablehlo(*tiny())).save(Path(folder, "tiny.tflite"))
        rows = [measure(case, Path(folder), options.rounds) for case in options.cases]
    header = [
        "Step",
        "LiteRT, ms",
        "Eager, ms",
        "Ratio",
        "LiteRT, MB",
        "Eager, MB",
        "Gap in loss",
        "Conversion, s",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
