"""Loading a file on each runtime, for one thread and float32. Each imports nothing but its runtime."""

from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

Run = Callable[[Sequence[np.ndarray]], np.ndarray]


def _tflite_model(module: ModuleType, path: Path) -> Run:
    model = module.TFLiteModel.load(path, threads=1)
    return lambda inputs: model.run(*inputs)[0]


def _interpreter(module: ModuleType, path: Path) -> Run:
    runner = module.Interpreter(str(path), num_threads=1).get_signature_runner()
    details = runner.get_input_details()
    names = sorted(details, key=lambda name: details[name]["index"])
    return lambda inputs: next(iter(runner(**dict(zip(names, inputs, strict=True))).values()))


def _executorch(module: ModuleType, path: Path) -> Run:
    import torch

    module._unsafe_reset_threadpool(1)
    program = module._load_for_executorch(str(path))
    return lambda inputs: program.forward([torch.from_numpy(x) for x in inputs])[0].numpy()


def _openvino(module: ModuleType, path: Path) -> Run:
    options = {
        "INFERENCE_NUM_THREADS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
        "CACHE_DIR": str(path.with_name("openvino-cache")),
    }
    request = module.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda inputs: request.infer(list(inputs), share_inputs=True)[0]


def _onnx_runtime(module: ModuleType, path: Path) -> Run:
    options = module.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = module.GraphOptimizationLevel.ORT_DISABLE_ALL  # the file has had it
    session = module.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def _mnn(module: ModuleType, path: Path) -> Run:
    expr = module.expr
    manager = module.nn.create_runtime_manager(({"backend": 0, "numThread": 1, "precision": "high"},))
    network = module.nn.load_module_from_file(
        str(path), [], [], runtime_manager=manager, shape_mutable=False, rearrange=True
    )

    def variable(x: np.ndarray) -> object:
        if x.dtype == np.float32:
            return expr.const(x, x.shape, expr.NCHW)
        return expr.const(x.astype(np.int32), x.shape, expr.NCHW, expr.int)

    def run(inputs: Sequence[np.ndarray]) -> np.ndarray:
        (output,) = network.forward([variable(x) for x in inputs])
        plain = expr.convert(output, expr.NCHW)
        return plain.read().copy()

    return run


class Runtime(NamedTuple):
    suffix: str  # of its files
    modules: Sequence[str]  # imported before anything is measured. `load` gets the last
    load: Callable[[ModuleType, Path], Run]


_LITERT = ["ai_edge_litert.schema_py_generated", "ai_edge_litert.interpreter"]
OURS = {
    "TFLiteModel": Runtime(".tflite", [*_LITERT, "hlo_export.artifacts.tflite.model"], _tflite_model),
    "Interpreter": Runtime(".tflite", _LITERT, _interpreter),
}
RUNTIMES = OURS | {
    "ExecuTorch": Runtime(".pte", ["torch", "executorch.extension.pybindings.portable_lib"], _executorch),
    "OpenVINO": Runtime(".xml", ["openvino"], _openvino),
    "ONNX Runtime": Runtime(".onnx", ["onnxruntime"], _onnx_runtime),
    "MNN": Runtime(".mnn", ["MNN"], _mnn),
}
