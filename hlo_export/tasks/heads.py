"""Which task a model was trained for."""

from typing import Any

from hlo_export.errors import ExportError
from hlo_export.interface import task as tasks

# For each task, the stems of transformers' Auto classes and of their tables. The first is the usual one.
_HEADS = {
    tasks.IMAGE_CLASSIFICATION: ["ImageClassification"],
    tasks.OBJECT_DETECTION: ["ObjectDetection"],
    tasks.IMAGE_SEGMENTATION: [
        "SemanticSegmentation",
        "ImageSegmentation",
        "InstanceSegmentation",
        "UniversalSegmentation",
    ],
    tasks.TEXT_CLASSIFICATION: ["SequenceClassification"],
    tasks.TOKEN_CLASSIFICATION: ["TokenClassification"],
}
_TORCHVISION_PACKAGES = {"detection": tasks.OBJECT_DETECTION, "segmentation": tasks.IMAGE_SEGMENTATION}


def checked_name(task: str) -> str:
    name = str(task).strip().lower().replace("_", "-")
    if name not in _HEADS:
        raise ExportError(f"task must be one of {', '.join(_HEADS)}, but is {task!r}")
    return name


def auto_class(task: str | None) -> str | None:
    """Return the class of transformers for a checkpoint that names none."""
    return f"AutoModelFor{_HEADS[task][0]}" if task in _HEADS else None


def library_of(model: Any) -> str | None:
    packages = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    return next((name for name in packages if name in ("transformers", "timm", "torchvision")), None)


def task_of(model: Any) -> str | None:
    """Return None for a model of none of these tasks, or of no known library."""
    library = library_of(model)
    if library == "transformers":
        return _of_transformers(model)
    if library == "timm":
        return tasks.IMAGE_CLASSIFICATION if getattr(model, "num_classes", 0) else None
    if library != "torchvision":
        return None
    modules = (kind.__module__.split(".") for kind in type(model).__mro__)
    parts = next(parts for parts in modules if parts[0] == "torchvision")
    if len(parts) == 3 and parts[1] == "models":
        return tasks.IMAGE_CLASSIFICATION
    return _TORCHVISION_PACKAGES.get(parts[-2])


def _of_transformers(model: Any) -> str | None:
    from transformers.models.auto import modeling_auto

    names = {kind.__name__ for kind in type(model).__mro__}
    for task, stems in _HEADS.items():
        for stem in stems:
            words = "".join(f"_{letter}" if letter.isupper() else letter for letter in stem).upper()
            for classes in getattr(modeling_auto, f"MODEL_FOR{words}_MAPPING_NAMES").values():
                if names.intersection([classes] if isinstance(classes, str) else classes):
                    return task
    return None
