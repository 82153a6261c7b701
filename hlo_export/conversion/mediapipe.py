"""Refusing at conversion what MediaPipe Tasks would refuse, or misread, in the app."""

from hlo_export.conversion.unit import Unit
from hlo_export.errors import ExportError


def require_its_program(unit: Unit) -> Unit:
    task = unit.signature.task
    if not (task and task.for_mediapipe):
        raise ExportError(
            "MediaPipe needs a picture of one size, its own outputs, and labels\n"
            "  fix: export the checkpoint with --task and --target mediapipe, "
            'or with export_for_task(..., target="mediapipe")'
        )
    if unit.options.integer_io:
        raise ExportError("a file for MediaPipe takes bytes already; leave out integer_io")
    return unit


def require_one_subgraph(unit: Unit) -> Unit:
    for node in unit.main.nodes:
        if node.subgraphs:
            raise ExportError(
                f"MediaPipe runs no loop or branch, and this model needs {node.code} at {node.location}\n"
                "  fix: leave out the target, and run the file on LiteRT itself"
            )
    return unit
