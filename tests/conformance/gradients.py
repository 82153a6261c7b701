"""A sample as a training step: the gradients of its results, by all its float inputs."""

from typing import Any

import torch

from .samples import Sample, nature_of


def _weighted_sum(y: torch.Tensor, phase: int) -> torch.Tensor:
    """Each element has a weight of its own, so that no gradient is zero or uniform by symmetry."""
    y = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
    weights = (torch.arange(y.numel()) * 7 + phase) % 11 - 4
    return (y * (weights.reshape(y.shape) / 4)).sum()


class Gradients(Sample):
    def __init__(self, sample: Sample, wanted: list[bool]) -> None:
        """`wanted` says for each input whether it gets a gradient."""
        super().__init__(sample.name, sample.function, sample.args, sample.kwargs)
        self.sample, self.wanted = sample, wanted

    def forward(self, *tensors: torch.Tensor) -> Any:
        with torch.enable_grad():
            inputs = [
                x.detach().requires_grad_(wanted) for x, wanted in zip(tensors, self.wanted, strict=True)
            ]
            results = [y for y in super().forward(*inputs) if torch.is_tensor(y) and y.requires_grad]
            loss = sum(_weighted_sum(y, phase) for phase, y in enumerate(results))
            leaves = [x for x in inputs if x.requires_grad]
            return list(torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True))


def differentiated(sample: Sample) -> Gradients | None:
    """None if eager has no gradient for it. An input for which eager has none is left out."""
    count = len(sample.inputs)

    def works(wanted: list[bool]) -> bool:
        return nature_of(Gradients(sample, wanted)) not in ("fails", "random")

    wanted = [x.is_floating_point() or x.is_complex() for x in sample.inputs]
    if not works(wanted):
        wanted = [wanted[i] and works([i == j for j in range(count)]) for i in range(count)]
    return Gradients(sample, wanted) if works(wanted) else None
