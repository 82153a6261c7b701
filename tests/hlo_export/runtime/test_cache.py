"""Executables on disk."""

from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from hlo_export.runtime.xla import cache, jaxlib
from hlo_export.runtime.xla.devices import Device
from tests.harness import BATCH, Case, check, f32


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_EXPORT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    """How many a new program needs for one size."""
    calls, original = [], Device._compiled
    monkeypatch.setattr(Device, "_compiled", lambda *arguments: calls.append(1) or original(*arguments))

    def count(batch=3, factor=2):
        calls.clear()
        check(Case(lambda x: x.sin() * factor, f32(BATCH, 4)), places=[{"batch": batch}])
        return len(calls)

    return count


def test_only_the_same_program_size_and_compiler_hit(folder, compilations, monkeypatch):
    assert [compilations(), compilations(), compilations(batch=4), compilations(factor=3)] == [1, 0, 1, 1]
    monkeypatch.setattr(jaxlib.version, "__version__", "99")
    assert compilations() == 1


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(folder, compilations, damage):
    compilations()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compilations(), compilations()] == [1, 0]


def test_it_may_be_off_or_unwritable(folder, compilations, monkeypatch):
    folder.write_text("a file is in the way")
    assert [compilations(), compilations()] == [1, 1]
    monkeypatch.setenv("HLO_EXPORT_CACHE", "OFF")
    assert cache.entry_for(b"", "") is None


def test_writers_at_once_keep_it_whole_and_bounded(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)

    def use(number):
        entry, contents = cache.entry_for(bytes([number % 7]), ""), bytes([number % 7]) * 1000
        cache.write(entry, contents)
        return cache.read(entry) in (None, contents)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, range(60)))
    assert 0 < sum(entry.stat().st_size for entry in folder.iterdir()) <= 3500


def test_a_backend_that_cannot_describe_itself_or_serialise_still_compiles(folder, compilations, monkeypatch):
    def unimplemented(*arguments):
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED")

    with monkeypatch.context() as patch:
        patch.setattr(jaxlib.xla_client, "get_topology_for_devices", unimplemented)
        assert [compilations(), compilations()] == [1, 1]
    monkeypatch.setattr(jaxlib.xla_client.LoadedExecutable, "serialize", unimplemented)
    assert [compilations(), compilations()] == [1, 1]
