"""Putting the substitutes in place, for the libraries that the user has imported."""

import ast
import functools
import hashlib
import inspect
import operator
import re
import sys
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from hlo_export.capture.patches import Patches
from hlo_export.capture.substitutes import (
    aimv2,
    aspect_ratio,
    boxes,
    patch_grids,
    pixtral,
    roi_heads,
    segments,
    tile_grids,
    xla_scan,
)
from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.tensors import Traced
from lowering.aten.fx.locations import GENERATED
from lowering.aten.refs import leaves_of


@dataclass(frozen=True)
class Substitute:
    module: str
    names: Sequence[str]  # the function, and then the helpers whose work the substitute also does
    fingerprints: Collection[str]  # of the versions that it was compared with
    function: Callable[..., Any]
    needs_trace: bool = True  # otherwise the export's eager runs call it too, and stop at the same checks


SUBSTITUTES = [
    Substitute(
        "torchvision.ops.boxes",
        ["batched_nms", "_batched_nms_coordinate_trick", "_batched_nms_vanilla"],
        {"e17596c5c2f4"},
        boxes.batched_nms,
    ),
    Substitute(
        "torchvision.models.detection.roi_heads",
        ["paste_masks_in_image", "paste_mask_in_image"],
        {"055708c9a4f1"},
        roi_heads.paste_masks_in_image,
    ),
    Substitute(
        "torchvision.models.detection.roi_heads",
        ["heatmaps_to_keypoints"],
        {"fd500039f2a0"},
        roi_heads.heatmaps_to_keypoints,
    ),
    Substitute("ultralytics.utils.nms", ["TorchNMS.nms"], {"979dbd4accd7"}, boxes.nms),
]


# These take the place of code that they know, and leave any other version to be traced as it is.
_VISION_UTILS = "transformers.vision_utils"
_SEGMENTERS = ("conditional_detr", "detr", "mask2former", "maskformer", "oneformer")
_OPTIONAL = [
    Substitute("torch_xla.experimental.scan", ["scan"], {"a235153f8791"}, xla_scan.refuse),
    *(
        Substitute(
            f"transformers.models.{name}.image_processing_{name}",
            ["compute_segments"],
            {"1807b47bb5d9", "74be58f9a5c1"},
            segments.refuse,
        )
        for name in _SEGMENTERS
    ),
    Substitute(
        "transformers.models.yolos.image_processing_yolos",
        ["get_size_with_aspect_ratio_yolos"],
        {"328cf072253a"},
        aspect_ratio.size_for_yolos,
        needs_trace=False,
    ),
    Substitute(
        "transformers.image_transforms",
        ["get_size_with_aspect_ratio"],
        {"ebe72e2a8e10"},
        aspect_ratio.size_with_aspect_ratio,
        needs_trace=False,
    ),
    Substitute(
        _VISION_UTILS,
        ["get_vision_position_ids"],
        {"3c152a7b8369"},
        patch_grids.patch_positions,
        needs_trace=False,
    ),
    Substitute(
        _VISION_UTILS,
        ["get_vision_window_index"],
        {"7eceaf07cf19"},
        patch_grids.window_order,
        needs_trace=False,
    ),
]
_PIXTRAL: list[tuple[str, list[str], str, Callable[..., Any]]] = [
    (
        "pixtral",
        ["PixtralVisionModel.forward", "generate_block_attention_mask"],
        "913bf8dd33d4",
        pixtral.encode,
    ),
    ("mistral3", ["Mistral3PatchMerger.forward"], "88f24be67cc5", pixtral.merge_patches),
    ("lighton_ocr", ["LightOnOcrPatchMerger.forward"], "88f24be67cc5", pixtral.merge_patches),
    ("lighton_ocr", ["LightOnOcrModel.get_image_features"], "cb19bb090339", pixtral.features_by_picture),
]
_OPTIONAL += [
    Substitute(f"transformers.models.{model}.modeling_{model}", names, {key}, function, needs_trace=False)
    for model, names, key, function in _PIXTRAL
]
_TILE_HELPERS = ["unpad_image", "image_size_to_num_patches", "get_anyres_image_grid_shape"]
_OPTIONAL += [
    Substitute(
        f"transformers.models.{model}.modeling_{model}",
        [f"{owner}.get_image_features", f"{owner}.pack_image_features", *_TILE_HELPERS],
        {key},
        tile_grids.tiled_features,
        needs_trace=False,
    )
    for model, owner, key in (
        ("llava_next", "LlavaNextModel", "25f31005b047"),
        ("llava_onevision", "LlavaOnevisionModel", "50f6f27578b5"),
    )
]
# Many of transformers' models have a copy of these methods.
_MODELS = re.compile(r"transformers\.models\.\w+\.modeling_\w+")
_ROPE_METHODS = ("get_rope_index", "get_vision_position_ids")
_ROPE_INDICES: dict[str, Callable[..., Any]] = {
    "5b288839966b": functools.partial(patch_grids.rope_index, variant="whole"),
    "b68d3f01883c": functools.partial(patch_grids.rope_index, variant="frames"),
    "5ed66614bcf3": functools.partial(patch_grids.rope_index, variant="frames"),
    "d9c4549c768b": functools.partial(patch_grids.rope_index, variant="merged"),
    "b061f6a24392": patch_grids.timed_rope_index,
}


def fingerprint(source: str, names: Sequence[str]) -> str:
    """Of these functions in a module's source, whatever their layout, comments and annotations."""
    texts = []
    for name in names:
        node: Any = ast.parse(source)
        for part in name.split("."):
            node = next((each for each in node.body if getattr(each, "name", "") == part), ast.Module([], []))
        parameters = [each.arg for each in ast.walk(node) if isinstance(each, ast.arg)]
        defaults = node.args.defaults if isinstance(node, ast.FunctionDef) else []
        statements = node.body[1:] if ast.get_docstring(node) else node.body
        texts += [*parameters, *map(ast.unparse, [*defaults, *statements])]
    return hashlib.sha256(re.sub(r"[\s()]", "", ";".join(texts)).encode()).hexdigest()[:12]


@functools.cache
def _fingerprint_of(module: types.ModuleType, *names: str) -> str | None:
    try:
        return fingerprint(inspect.getsource(module), names)
    except OSError:  # as in a frozen program
        return None


def _forward(*args: Any, **kwargs: Any) -> Any:
    target: Any = "the function to call"
    return target(*args, **kwargs)


def _code_for(
    module: types.ModuleType, substitute: Substitute, function: types.FunctionType
) -> types.CodeType:
    """The function's code is replaced, and not its name, since models import it under names of their own."""
    code = function.__code__
    stock = types.FunctionType(code, function.__globals__, None, function.__defaults__)

    @unlogged
    def call(*args: Any, **kwargs: Any) -> Any:
        if not substitute.needs_trace:
            result = substitute.function(*args, **kwargs)
            return stock(*args, **kwargs) if result is NotImplemented else result
        traced = next((x for x in leaves_of((args, kwargs)) if isinstance(x, Traced)), None)
        if traced is None:  # as from another thread
            return stock(*args, **kwargs)
        if _fingerprint_of(module, *substitute.names) not in substitute.fingerprints:
            library = substitute.module.partition(".")[0]
            version = getattr(sys.modules[library], "__version__", "")
            raise traced.content.tracer.b.refusal(
                f"{substitute.module}.{substitute.names[0]} loops over values in Python, and its code in "
                f"{library} {version} is not one that we have a substitute for",
                f"install a version of {library} that docs/models.md lists, or upgrade hlo-export",
            )
        return substitute.function(*args, **kwargs)

    constants = tuple(call if x == "the function to call" else x for x in _forward.__code__.co_consts)
    return _forward.__code__.replace(co_consts=constants, co_filename=GENERATED)


def optional_substitutes() -> list[Substitute]:
    found = [each for each in _OPTIONAL if each.module in sys.modules]
    for module in [name for name in list(sys.modules) if _MODELS.fullmatch(name)]:
        for name, owner in list(vars(sys.modules[module]).items()):
            if isinstance(owner, type) and _ROPE_METHODS[0] in vars(owner):
                names = [f"{name}.{method}" for method in _ROPE_METHODS]
                found += [Substitute(module, names, {key}, each) for key, each in _ROPE_INDICES.items()]
    return [
        each for each in found if _fingerprint_of(sys.modules[each.module], *each.names) in each.fingerprints
    ]


def patch(patches: Patches) -> None:
    if (module := sys.modules.get(aimv2.MODULE)) and _fingerprint_of(
        module, *aimv2.NAMES
    ) == aimv2.FINGERPRINT:
        mask = functools.partial(aimv2.mask_as_in_eager, module.create_causal_mask)
        patches.set(module, "create_causal_mask", mask)
    xla_scan.restore_gru(patches)
    for substitute in (*SUBSTITUTES, *optional_substitutes()):
        try:
            module = sys.modules[substitute.module]
            function = inspect.unwrap(operator.attrgetter(substitute.names[0])(module))
        except (KeyError, AttributeError):
            continue
        if isinstance(function, types.FunctionType) and not function.__closure__:
            patches.set(function, "__code__", _code_for(module, substitute, function))
