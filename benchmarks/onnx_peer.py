"""ONNX Runtime as a peer, with a model of the same dynamic shapes."""

import time
from collections.abc import Sequence
from pathlib import Path

import onnxruntime
import torch

from benchmarks.models import Workload
from benchmarks.tflite_timing import Contender


def export(workload: Workload, path: Path) -> None:
    example, shapes = workload.inputs(workload.example), workload.dynamic_shapes
    torch.onnx.export(workload.model(), example, path, dynamic_shapes=shapes, dynamo=True, verbose=False)


class Session(Contender):
    def __init__(self, path: Path, inputs: Sequence[torch.Tensor]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._feeds = {
            port.name: x.numpy() for port, x in zip(self._session.get_inputs(), inputs, strict=True)
        }
        self.call()

    def call(self) -> float:
        start = time.process_time()
        (self.output,) = self._session.run(None, self._feeds)
        return time.process_time() - start
