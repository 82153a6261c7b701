"""Saving, loading, and refusing files that are not what was saved."""

import errno
import os
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

from hlo_export import ExportError, FormatError, TFLiteModel, export_to_stablehlo, to_tflite
from hlo_export.artifacts.tflite import description
from lowering.tflite.file import container
from tests.harness import bare_litert
from tests.harness.models import IMAGE_AXES, assert_close, conv_net, export, image


@pytest.fixture
def saved(tmp_path):
    to_tflite(conv_net()[1]).save(path := tmp_path / "model.tflite")
    return path


def test_the_same_model_gives_the_same_bytes(saved, tmp_path):
    again = export_to_stablehlo(conv_net()[0], image(), dynamic_shapes=(IMAGE_AXES,))
    for edge in (to_tflite(again), to_tflite(again.bytecode()), TFLiteModel.load(saved)):
        edge.save(path := tmp_path / "again.tflite")
        assert path.read_bytes() == saved.read_bytes()


def test_any_changed_or_missing_byte_is_noticed(saved):
    whole, draw = saved.read_bytes(), random.Random(0)
    places = [0, 5, len(whole) - 1, len(whole) - 12, *(draw.randrange(len(whole)) for _ in range(60))]
    for place in places:
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :]):
            saved.write_bytes(damaged)
            with pytest.raises(FormatError, match=r"model\.tflite is"):
                TFLiteModel.load(saved)


def test_a_missing_file_or_a_folder_is_an_error(tmp_path):
    for path in (tmp_path / "absent.tflite", tmp_path):
        with pytest.raises(FormatError, match="cannot read"):
            TFLiteModel.load(path)


def test_a_newer_file_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(description, "_VERSION", 99)
        to_tflite(conv_net()[1]).save(path := tmp_path / "model.tflite")
    with pytest.raises(FormatError, match="version 99; upgrade hlo-export"):
        TFLiteModel.load(path)


def test_a_full_disk_leaves_the_earlier_file(saved, monkeypatch):
    before, edge = saved.read_bytes(), to_tflite(export(torch.sin, torch.ones(2)))

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ExportError, match="No space left"):
        edge.save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_a_model_outlives_changes_to_its_weights_and_its_path(tmp_path):
    layer, x = nn.Linear(40, 40).requires_grad_(False), torch.randn(2, 40)
    edge, expected = to_tflite(export(layer, x)), layer(x)
    layer.weight.zero_()
    edge.save(path := tmp_path / "model.tflite")
    loaded = TFLiteModel.load(path)
    to_tflite(export(torch.sin, x)).save(path)
    loaded.save(path)
    assert_close([edge(x), loaded(x), TFLiteModel.load(path)(x)], [expected] * 3)


def test_weights_beyond_the_flatbuffer_limit_follow_it_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_FLATBUFFER_LIMIT", 1000)
    monkeypatch.setattr(container, "_CHUNK", 512)
    model, program = conv_net()
    to_tflite(program).save(path := tmp_path / "model.tflite")
    packed = schema.Model.GetRootAs(path.read_bytes())
    offsets = [packed.Buffers(index).Offset() for index in range(packed.BuffersLength())]
    assert b"buffer_location" in [entry.name for entry in bare_litert.tables(path).metadata]
    assert any(offsets) and all(offset % 16 == 0 for offset in offsets)
    (x,) = image(3, 9, 31)
    assert_close(TFLiteModel.load(path)(x), model(x))
    assert_close(torch.from_numpy(bare_litert.compiled(path)([x.numpy()])[1]), model(x)["logits"])


@pytest.mark.slow
def test_without_the_extra_importing_works_and_converting_names_the_command():
    script = (
        "import sys; sys.modules['ai_edge_litert'] = None\n"
        "import hlo_export.edge, hlo_export.tflite\n"
        "try: hlo_export.to_tflite(b'')\n"
        "except hlo_export.ExportError as error: print(error)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'hlo-export[tflite]'" in done.stdout, done.stderr


def annotate(path, edit=lambda model: None):
    """As the standard populator does: it packs the flatbuffer anew, and appends an archive."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    model.metadata.append(schema.MetadataT(name="TFLITE_METADATA", buffer=len(model.buffers)))
    model.buffers.append(schema.BufferT(data=np.arange(99, dtype=np.uint8)))
    edit(model)
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    append_labels(path)


def append_labels(path):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "ant\nbee")


@pytest.mark.parametrize("add", [append_labels, annotate])
@pytest.mark.parametrize("quantize", [None, "dynamic_int8", "weight_only_int4"])
def test_a_file_opens_after_another_tool_added_metadata(tmp_path, add, quantize):
    edge, (x,) = to_tflite(conv_net()[1], quantize=quantize), image(3, 9, 31)
    edge.save(path := tmp_path / "model.tflite")
    add(path)
    loaded = TFLiteModel.load(path)
    assert_close(loaded(x), edge(x))
    assert loaded.files == {"labels.txt": b"ant\nbee"}


@pytest.mark.parametrize(
    ("fixture", "add"), [("model-v1.tflite", append_labels), ("two-checksums.tflite", annotate)]
)
def test_so_does_a_file_that_was_saved_earlier(tmp_path, fixture, add):
    original = Path(__file__).parents[2] / "fixtures" / fixture
    (path := tmp_path / fixture).write_bytes(original.read_bytes())
    add(path)
    assert str(TFLiteModel.load(path)) == str(TFLiteModel.load(original))


def _change_a_weight(model):
    largest = max(model.buffers, key=lambda buffer: 0 if buffer.data is None else len(buffer.data))
    largest.data = largest.data ^ (np.arange(len(largest.data)) == 70).astype(np.uint8)


@pytest.mark.parametrize("edit", [_change_a_weight, lambda model: model.subgraphs[0].operators.reverse()])
def test_a_tool_may_change_nothing_but_metadata(saved, edit):
    annotate(saved, edit)
    with pytest.raises(FormatError, match="changed more than its metadata"):
        TFLiteModel.load(saved)


def test_damage_is_noticed_before_and_within_an_archive(saved):
    append_labels(saved)
    whole = saved.read_bytes()
    half = len(whole) // 2
    changed = whole[:half] + bytes([whole[half] ^ 1]) + whole[half + 1 :]
    for damaged in (changed, whole[:-5], whole.replace(b"ant\nbee", b"ant\nbed")):
        saved.write_bytes(damaged)
        with pytest.raises(FormatError, match=r"model\.tflite is damaged"):
            TFLiteModel.load(saved)
