"""The names of `torch_xla.stablehlo`, with dynamic shapes and without torch_xla."""

from hlo_export.capture.composite_builder import StableHLOCompositeBuilder
from hlo_export.xla.api import (
    StableHLOExportOptions,
    StableHLOGraphModule,
    exported_program_to_stablehlo,
    save_as_stablehlo,
    save_stablehlo_graph_as_tf,
    save_torch_model_as_stablehlo,
    save_torch_module_as_tf_saved_model,
)

__all__ = [
    "StableHLOCompositeBuilder",
    "StableHLOExportOptions",
    "StableHLOGraphModule",
    "exported_program_to_stablehlo",
    "save_as_stablehlo",
    "save_stablehlo_graph_as_tf",
    "save_torch_model_as_stablehlo",
    "save_torch_module_as_tf_saved_model",
]
