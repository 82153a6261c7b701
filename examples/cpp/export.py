"""Writes the file that stream.cc runs. Usage: python export.py FILE"""

import sys

import torch
from torch.export import Dim

from hlo_export import export_to_stablehlo, to_tflite


class MovingAverage(torch.nn.Module):
    """The mean of each sample and the two before it, which may lie in an earlier chunk."""

    def __init__(self):
        super().__init__()
        self.register_buffer("tail", torch.zeros(2))

    def forward(self, chunk):
        samples = torch.cat([self.tail, chunk])
        self.tail.copy_(samples[-2:])
        return {"average": (samples[:-2] + samples[1:-1] + samples[2:]) / 3}


axes = {0: Dim("length", min=1, max=4096)}
program = export_to_stablehlo(MovingAverage().eval(), (torch.zeros(8),), dynamic_shapes=(axes,))
to_tflite(program).save(sys.argv[1])
