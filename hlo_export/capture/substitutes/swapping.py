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
from hlo_export.capture.substitutes import boxes, roi_heads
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


def patch(patches: Patches) -> None:
    for substitute in SUBSTITUTES:
        try:
            module = sys.modules[substitute.module]
            function = operator.attrgetter(substitute.names[0])(module)
        except (KeyError, AttributeError):
            continue
        if isinstance(function, types.FunctionType) and not function.__closure__:
            patches.set(function, "__code__", _code_for(module, substitute, function))
