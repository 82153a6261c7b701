"""Loaded files that are mapped, with their packed weights in the cache."""

import gc
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import hlo_export
from hlo_export import ExportError, FormatError, InputError, TFLiteModel, generate, to_tflite
from hlo_export.artifacts.tflite import mapped
from hlo_export.runtime.litert import weight_cache, xnnpack

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="files are mapped only on Linux")
IDS = np.array([[1, 5, 90, 7, 3]])


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = torch.nn.Embedding(99, 64), torch.nn.Linear(64, 256)

    def forward(self, ids):
        return self.linear(self.table(ids))


def converted(seed):
    torch.manual_seed(seed)
    shapes = ({1: torch.export.Dim("n", min=1, max=9)},)
    return to_tflite(
        hlo_export.export_to_stablehlo(Net().eval(), (torch.tensor(IDS),), dynamic_shapes=shapes)
    )


@pytest.fixture(scope="module")
def original():
    return converted(0)


@pytest.fixture(scope="module")
def other():
    return converted(1)


@pytest.fixture
def path(original, tmp_path):
    original.save(tmp_path / "net.tflite")
    return tmp_path / "net.tflite"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_EXPORT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(mapped, "LEAST_BYTES", 1)
    return tmp_path / "cache"


@pytest.fixture
def packings(monkeypatch):
    """Whether each attempt to pack worked."""
    results, pack = [], xnnpack.pack
    monkeypatch.setattr(xnnpack, "pack", lambda *given: results.append(pack(*given)) or results[-1])
    return results


def agree(model, original, ids=IDS):
    return np.array_equal(model.run(ids)[0], original.run(ids)[0])


def mappings(entry):
    """How often this process maps the file."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sum(int(line.split()[4]) == entry.stat().st_ino for line in lines)


def overwrite(file, change):
    file.chmod(0o600)
    file.write_bytes(change(file.read_bytes()))


def flipped(data):
    return data[:20_000] + bytes([data[20_000] ^ 0x40]) + data[20_001:]


def test_weights_are_packed_once_and_mapped(original, path, folder, packings):
    first, second = TFLiteModel.load(path), TFLiteModel.load(shutil.copy(path, f"{path}.2"), threads=2)
    assert agree(first, original) and agree(second, original) and agree(second, original, IDS[:, :2])
    (entry,) = folder.glob("*.packed")
    assert packings == [True] and mappings(entry) == 2
    assert second.report() == original.report()
    assert [each.stat().st_mode & 0o777 for each in (folder, *folder.iterdir())] == [0o700, 0o400, 0o400]
    with pytest.raises(InputError, match="out of range"):
        first.run(IDS + 99)
    first.cycle = first
    del first, second
    gc.collect()
    assert mappings(entry) == 0


def test_all_signatures_of_a_decoder_share_them(tmp_path, folder):
    config = transformers.LlamaConfig(
        vocab_size=99, hidden_size=64, intermediate_size=256, num_hidden_layers=1
    )
    model = transformers.LlamaForCausalLM(config).eval()
    file = to_tflite(hlo_export.export_for_generation(model, max_length=16))
    file.save(tmp_path / "net.tflite")
    loaded = TFLiteModel.load(tmp_path / "net.tflite")
    assert np.array_equal(*(generate(each, IDS, max_new_tokens=6, stop=()) for each in (loaded, file)))
    (entry,) = folder.glob("*.packed")
    assert mappings(entry) == 1 and entry.stat().st_size < 1.2 * 4 * model.num_parameters()


@pytest.mark.parametrize("cache", ["cold", "warm", "off"])
def test_a_model_outlives_its_file_and_the_cache(original, other, path, folder, cache, monkeypatch):
    if cache == "off":
        monkeypatch.setenv("HLO_EXPORT_CACHE", "off")
    if cache == "warm":
        TFLiteModel.load(path).run(IDS)
    model, contents = TFLiteModel.load(path), path.read_bytes()
    assert folder.exists() == (cache != "off")
    for replacement in (other.file.contents()[:], b""):
        path.write_bytes(replacement)
        assert agree(model, original)
    path.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    assert agree(model, original)
    model.save(path)
    assert path.read_bytes() == contents


def test_a_damaged_file_is_refused_though_the_cache_knows_it(path, folder, monkeypatch):
    monkeypatch.setattr(weight_cache, "_CHUNK", 64)  # so that its key stays the same
    TFLiteModel.load(path)
    overwrite(path, flipped)
    with pytest.raises(FormatError, match=r"net\.tflite is damaged"):
        TFLiteModel.load(path)
    assert len(list(folder.iterdir())) == 1


def test_files_with_one_key_and_one_checksum_stay_apart(original, path, monkeypatch):
    monkeypatch.setattr(weight_cache, "_CHUNK", 64)
    assert agree(TFLiteModel.load(path), original)
    contents = bytearray(path.read_bytes())
    torch.manual_seed(0)
    place = contents.index(Net().linear.weight[3].detach().numpy().tobytes())
    for offset, byte in enumerate(bytes.fromhex("410671db01")):  # the polynomial of CRC-32
        contents[place + offset] ^= byte
    assert zlib.crc32(contents) == zlib.crc32(path.read_bytes())
    path.write_bytes(contents)
    model = TFLiteModel.load(path)
    monkeypatch.setattr(mapped, "LEAST_BYTES", 1 << 30)
    assert agree(model, TFLiteModel.load(path)) and not agree(model, original)


@pytest.mark.parametrize("suffix", ["model", "packed"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], flipped])
def test_a_damaged_entry_is_replaced(original, path, folder, suffix, damage):
    earlier = TFLiteModel.load(path)
    earlier.run(IDS)
    (entry,) = folder.glob(f"*.{suffix}")
    size = entry.stat().st_size
    overwrite(entry, damage)
    damaged = entry.read_bytes()
    assert agree(TFLiteModel.load(path), original)
    (entry,) = folder.glob(f"*.{suffix}")
    assert entry.stat().st_size == size and entry.read_bytes() != damaged
    with pytest.raises(ExportError, match="overwritten while in use"):
        earlier.run(IDS)


def test_another_runtime_or_a_writable_entry_packs_again(path, folder, packings, monkeypatch):
    TFLiteModel.load(path).run(IDS)
    next(folder.glob("*.packed")).chmod(0o666)
    TFLiteModel.load(path).run(IDS)
    monkeypatch.setattr(weight_cache, "_runtime", lambda: "another processor")
    TFLiteModel.load(path).run(IDS)
    assert packings == [True] * 3


def test_without_a_cache_or_any_room_it_still_runs(original, path, folder, packings, monkeypatch):
    folder.write_text("a file is in the way")
    assert agree(TFLiteModel.load(path), original) and packings == [True]
    full = shutil.disk_usage(path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert agree(TFLiteModel.load(path), original) and packings == [True]


@pytest.mark.parametrize("room", [0, 5000, 65_536 + 1024 + 128])
def test_a_disk_that_fills_while_xnnpack_writes_is_no_abort(original, path, folder, room, monkeypatch):
    def cramped(*command, run=subprocess.run, **options):
        return run(
            *command, **options, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        )

    monkeypatch.setattr(subprocess, "run", cramped)
    assert agree(TFLiteModel.load(path), original)
    assert [entry.suffix for entry in folder.iterdir()] == [".model"]


def test_loads_at_once_are_right_and_keep_it_bounded(original, other, path, folder, monkeypatch):
    other.save(f"{path}.2")
    monkeypatch.setattr(weight_cache, "MOST_BYTES", most := 2 * path.stat().st_size + 1)
    folder.mkdir()
    (folder / "mine.model").write_text("the user's")
    with ThreadPoolExecutor(4) as pool:
        pairs = [(path, original), (f"{path}.2", other)] * 6
        assert all(pool.map(lambda pair: agree(TFLiteModel.load(pair[0]), pair[1]), pairs))
    (folder / "mine.model").unlink()
    assert 0 < sum(entry.stat().st_size for entry in folder.iterdir()) <= most


def test_nothing_stays_open_or_in_the_temporary_folder(original, path, tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_EXPORT_CACHE", "off")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    assert agree(TFLiteModel.load(path), original)
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) == before and list(tmp_path.iterdir()) == [path]


class Twice(torch.nn.Module):
    def __init__(self, second):
        super().__init__()
        self.second = second
        self.weight = torch.nn.Parameter(torch.randn(64, 128))
        self.reshaped = torch.nn.Parameter(self.weight.detach().reshape(128, 64).clone())
        self.doubled = torch.nn.Parameter(2 * self.weight.detach())
        self.bias = torch.nn.Parameter(torch.randn(64))

    def forward(self, x):
        return F.linear(x, self.weight), self.second(self, x)


@pytest.mark.parametrize(
    ("second", "quantize", "is_shared"),
    [
        (lambda net, x: F.linear(x[:, :64], net.reshaped), None, False),
        (lambda net, x: F.linear(x, net.doubled), "dynamic_int8", False),
        (lambda net, x: F.linear(x, net.doubled), "dynamic_int4", False),
        (lambda net, x: F.linear(5 * x.exp(), net.weight), "int8", False),
        (lambda net, x: F.linear(x.sin(), net.weight, net.bias), "dynamic_int8", False),
        (lambda net, x: [F.linear(x.sin(), net.weight, bias) for bias in (net.bias, -net.bias)], None, True),
        *(
            (lambda net, x: F.linear(x.sin(), net.weight).relu(), quantize, True)
            for quantize in (None, "dynamic_int8", "dynamic_int4")
        ),
    ],
)
def test_equal_bytes_that_pack_differently_are_not_confused(tmp_path, folder, second, quantize, is_shared):
    x = torch.randn(3, 128)
    options = {"samples": [x]} if quantize == "int8" else {}
    file = to_tflite(hlo_export.export_to_stablehlo(Twice(second).eval(), (x,)), quantize=quantize, **options)
    file.save(tmp_path / "net.tflite")
    torch.testing.assert_close(TFLiteModel.load(tmp_path / "net.tflite")(x), file(x), rtol=0, atol=0)
    assert any(folder.glob("*.packed")) == is_shared
    assert ("weight cache: unsafe" in str(file.report())) != is_shared


class Windows(torch.nn.Module):
    def __init__(self, size, groups):
        super().__init__()
        self.weight, self.groups = torch.nn.Parameter(torch.randn(32, 32 // groups, size, size)), groups

    def forward(self, x):
        windows = [(1, 0, 1), (2, 0, 1), (1, 1, 1), (2, 2, 2)]
        return [F.conv2d(x, self.weight, None, *window, self.groups) for window in windows]


@pytest.mark.parametrize(("size", "groups"), [(1, 1), (1, 32), (3, 1), (3, 32)])
def test_convolutions_share_a_weight_whatever_their_windows(tmp_path, folder, size, groups):
    x = torch.randn(1, 32, 9, 9)
    file = to_tflite(hlo_export.export_to_stablehlo(Windows(size, groups).eval(), (x,)), winograd=False)
    file.save(tmp_path / "net.tflite")
    torch.testing.assert_close(TFLiteModel.load(tmp_path / "net.tflite")(x), file(x), rtol=0, atol=0)
    assert any(folder.glob("*.packed"))
