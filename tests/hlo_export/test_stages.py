"""An export and a conversion show their work: as files, in the log, and as progress."""

import dataclasses
import io
import logging
import re
import sys
import threading

import pytest
import torch

from hlo_export import ExportError, export_to_stablehlo, to_tflite
from hlo_export.conversion import targets
from hlo_export.conversion.options import ConversionOptions
from hlo_export.conversion.pipeline import convert
from lowering import progress
from tests.harness import BATCH, Case, assert_matches, f32


class Branching(torch.nn.Module):
    def forward(self, x):
        if x.shape[0] > 4:
            return x.tanh()
        return x + 1


def exported(**options):
    shapes = ({0: torch.export.Dim("n", min=1, max=9)},)
    return export_to_stablehlo(Branching().eval(), (torch.ones(3),), dynamic_shapes=shapes, **options)


def stages_in(folder):
    return [file.stem.partition("-")[2] for file in sorted(folder.iterdir())]


@pytest.fixture
def dumps(tmp_path, monkeypatch):
    folder = tmp_path / "new folder"
    monkeypatch.setenv("HLO_EXPORT_DUMP", str(folder))
    return folder


def test_the_paths_and_each_graph_on_the_way_to_xla_are_dumped(dumps):
    assert_matches(exported(dynamism="padded")(torch.ones(5)), torch.ones(5).tanh())
    stages = stages_in(dumps)
    assert stages[:4] == ["paths", "merge", "program", "padded.pad_with_static_types"]
    assert stages[-3:] == ["xla-cpu.pad_to_bounds", "xla-cpu.lay_out_for_cpu", "xla-cpu.limit_fusion"]
    line = Branching.forward.__code__.co_firstlineno + 1
    assert (dumps / "0001-paths.txt").read_text().splitlines() == [
        "path 1:",
        f"  5 <= n is False  # test_stages.py:{line}",
        "path 2:",
        f"  5 <= n is True  # test_stages.py:{line}",
    ]
    assert f"= tanh %0 : f32[n]  # test_stages.py:{line + 1}" in (dumps / "0003-program.txt").read_text()


# MediaPipe's takes only the programs of tasks.
TARGETS = [
    each for each in (*targets.TARGETS.values(), targets.LITERT_TORCH) if each is not targets.MEDIAPIPE
]


@pytest.mark.parametrize("target", TARGETS, ids=lambda t: t.name)
def test_a_derived_target_runs_the_passes_that_it_lists_and_guards_memory(target, dumps):
    case = Case(torch.nn.Linear(4, 4), f32(2, 4))
    derived = dataclasses.replace(target, name="mine", profile=dataclasses.replace(target.profile))
    options = ConversionOptions()
    if target is targets.INTEGER:
        options = ConversionOptions(mode="int8", samples=[case.inputs_at("max")])
    convert({"../main": case.export()}, options, derived)
    listed = [*target.boundary_passes, *target.module_passes, *target.lowering_passes]
    listed += [*target.subgraph_passes, *target.quantization_passes]
    expected = [*(f"mine.{each.__name__}" for each in listed), f"{target.profile.name}.guard_shared_memory"]
    remaining = iter(stages_in(dumps))
    assert [stage for stage in expected if stage in remaining] == expected  # in this order
    assert "= FULLY_CONNECTED" in next(dumps.glob("*mine.fuse.txt")).read_text()


def test_a_dump_replaces_no_file(dumps):
    dumps.mkdir()
    own = {dumps / name: name for name in ("0001-paths.txt", "0002-merge.txt", "notes.txt")}
    for file, text in own.items():
        file.write_text(text)
    exported()
    exported()
    assert {file: file.read_text() for file in own} == own
    assert stages_in(dumps)[2:-1] == ["paths", "merge", "program"] * 2


def test_a_dump_folder_that_is_a_file_is_refused(dumps):
    dumps.write_text("mine")
    with pytest.raises(ExportError, match="HLO_EXPORT_DUMP"):
        exported()
    assert dumps.read_text() == "mine"


def test_each_stage_logs_its_name_and_time(caplog):
    with caplog.at_level(logging.DEBUG, "hlo_export"):
        to_tflite(exported())
    matches = (re.fullmatch(r"(\S+) took \d+\.\d+ s", message) for message in caplog.messages)
    assert {"trace", "merge", "export", "cpu.legalize", "convert"} <= {each[1] for each in matches if each}


class Screen(io.StringIO):
    def __init__(self, *, is_terminal):
        super().__init__()
        self.is_terminal = is_terminal
        self.shows_a_path = threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        if "export: trace: path 1... " in text:
            self.shows_a_path.set()
        return super().write(text)


class NotebookCell(Screen):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("screen", [Screen(is_terminal=True), NotebookCell(is_terminal=False)])
def test_long_work_shows_progress_and_leaves_no_thread(screen, monkeypatch):
    def slow_tanh(b, x):
        assert screen.shows_a_path.wait(60)
        return b.elementwise("tanh", x)

    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_DELAY", 0.01)
    threads = set(threading.enumerate())
    Case(torch.tanh, f32(BATCH)).export(rules={torch.ops.aten.tanh.default: slow_tanh})
    assert screen.getvalue().endswith(" \r")  # the line is erased
    assert set(threading.enumerate()) <= threads


def test_a_pipe_gets_no_progress(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Screen(is_terminal=False))
    with progress.progress("Saving", at_once=True):
        exported()
    assert sys.stderr.getvalue() == ""
