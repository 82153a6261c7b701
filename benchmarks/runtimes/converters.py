"""Each runtime's own way from a PyTorch model to a file. The peers get the one size that is timed."""

from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.models import Workload
from hlo_export import export_to_stablehlo, to_tflite


def _tflite(workload: Workload, path: Path) -> None:
    example = workload.inputs(workload.example)
    program = export_to_stablehlo(workload.model(), example, dynamic_shapes=workload.dynamic_shapes)
    to_tflite(program).save(path)


def _with_plain_attention(workload: Workload) -> torch.nn.Module:
    """The default attention is exported with a test for NaN, which costs time, and which MNN lacks."""
    model = workload.model()
    for module in model.modules():
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")
    return model


def _executorch(workload: Workload, path: Path) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.utils.configs import (
        get_transform_passes,
        get_xnnpack_edge_compile_config,
    )
    from executorch.exir import to_edge_transform_and_lower
    from executorch.exir.passes.constant_prop_pass import constant_prop_pass

    program = torch.export.export(_with_plain_attention(workload), workload.inputs(workload.usual))
    lowered = to_edge_transform_and_lower(
        constant_prop_pass(program),  # or each call would resize DINOv2's position embeddings
        transform_passes=get_transform_passes(),
        partitioner=[XnnpackPartitioner()],
        compile_config=get_xnnpack_edge_compile_config(),
    )
    path.write_bytes(lowered.to_executorch().buffer)


def _openvino(workload: Workload, path: Path) -> None:
    import openvino

    model, inputs = workload.model(), workload.inputs(workload.usual)
    model(*inputs)  # fills its caches, since two traces must agree
    converted = openvino.convert_model(model, example_input=inputs, input=[x.shape for x in inputs])
    openvino.save_model(converted, path, compress_to_fp16=False)


def _export_onnx(workload: Workload, path: Path) -> None:
    model, inputs = _with_plain_attention(workload), workload.inputs(workload.usual)
    names = [f"x{number}" for number in range(len(inputs))]
    torch.onnx.export(
        model, inputs, path, input_names=names, output_names=["y"], external_data=False, verbose=False
    )


def _onnx_runtime(workload: Workload, path: Path) -> None:
    """Save the graph as it is after optimisation, with packed weights in a file that can be mapped."""
    import onnxruntime

    _export_onnx(workload, plain := path.with_name("plain.onnx"))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "onnx.data")
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    onnxruntime.InferenceSession(plain, options, ["CPUExecutionProvider"])
    plain.unlink()


def _mnn(workload: Workload, path: Path) -> None:
    import _tools  # MNN's converter. The `mnnconvert` command around it also sends usage reports

    _export_onnx(workload, plain := path.with_name("plain.onnx"))
    _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", str(plain), "--MNNModel", str(path)])
    plain.unlink()


BY_SUFFIX: dict[str, Callable[[Workload, Path], None]] = {
    ".tflite": _tflite,
    ".pte": _executorch,
    ".xml": _openvino,
    ".onnx": _onnx_runtime,
    ".mnn": _mnn,
}
