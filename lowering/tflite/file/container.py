"""The bytes of a file: the flatbuffer, the buffers one by one, a checksum, and perhaps a zip archive.

The flatbuffer is packed with placeholders for its buffers and patched once their places are known,
so no more than one weight is ever copied at a time.

A tool that adds metadata packs the flatbuffer anew, and drops the checksum of the bytes. So a second one, in
a buffer, covers the tables and the buffers wherever they lie.
"""

import io
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from lowering.tflite import packages
from lowering.tflite.file.tables import Pending, set_metadata
from shape_inference import FormatError

IDENTIFIER = b"TFL3"
STANDARD_METADATA = "TFLITE_METADATA"  # other tools may replace it
_CONTENT_MARK = b"hlo_export.checksum:"  # starts the last of our buffers, which ends with the second CRC-32
_TRAILER = struct.Struct("<QI10s")  # the length and CRC-32 of all before it, then the mark
_MARK = b"hlo-export"
_CHUNK = 1 << 22
_ALIGNMENT = 16
_OVERREAD = 128  # XNNPACK may read this far past the end of a tensor
_TINY = 64  # bytes that stay inside the flatbuffer
_FLATBUFFER_LIMIT = 2**31 - 2**27  # leaves room for the tables
_DATA_FIELD, _OFFSET_FIELD = 4, 6  # places in the vtable of Buffer


def _array(data: np.ndarray | Pending) -> np.ndarray:
    return data.compute() if isinstance(data, Pending) else data


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the bytes of `array` in row-major order, without a copy of the whole."""
    if array.nbytes <= _CHUNK:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        rows = max(_CHUNK * len(array) // array.nbytes, 1)
        for start in range(0, len(array), rows):
            yield from _chunks(array[start : start + rows])


def write(model: Any, file: BinaryIO, files: Mapping[str, bytes] = {}) -> None:
    """Write a `ModelT`, which this uses up, to an empty file that is also open for reading."""
    sizes = [buffer.data.nbytes + 2 * _ALIGNMENT for buffer in model.buffers if buffer.data is not None]
    outside = sum(sizes) > _FLATBUFFER_LIMIT  # then a buffer is an offset and a size, and not a vector
    if outside:
        set_metadata(model, "buffer_location", b"outside flatbuffers")
    model.buffers.append(_blank_checksum())
    head, large = _head(model, outside)
    file.write(head)
    packed = packages.schema().Model.GetRootAs(head)
    store = _Store(file)
    checksum, replaceable = zlib.crc32(head), _buffers_named(model, STANDARD_METADATA)
    for index, data in large.items():
        array = _array(data)
        place = store.add(array)
        if index not in replaceable:
            for chunk in _chunks(array):
                checksum = zlib.crc32(chunk.data, checksum)
        table = packed.Buffers(index)._tab
        if outside:
            struct.pack_into("<Q", head, table.Pos + table.Offset(_OFFSET_FIELD), place)
        else:  # a vector is its length and then its bytes, anywhere after the field that points to it
            field = table.Pos + table.Offset(_DATA_FIELD)
            struct.pack_into("<I", head, field, place - 4 - field)
    table = packed.Buffers(len(model.buffers) - 1)._tab
    struct.pack_into("<I", head, table.Vector(table.Offset(_DATA_FIELD)) + len(_CONTENT_MARK), checksum)
    file.write(bytes(_OVERREAD))
    length = file.tell()
    file.seek(0)
    file.write(head)
    file.write(_TRAILER.pack(length, _checksum(file, length), _MARK))
    if files:
        with zipfile.ZipFile(file, "w") as archive:  # not compressed, since MediaPipe reads it in place
            for name, contents in files.items():
                entry = zipfile.ZipInfo(name)
                entry.external_attr = 0o644 << 16
                archive.writestr(entry, contents)
    file.flush()


def _blank_checksum() -> Any:
    return packages.schema().BufferT(data=np.frombuffer(_CONTENT_MARK + bytes(4), np.uint8))


def _buffers_named(model: Any, name: str) -> list[int]:
    return [entry.buffer for entry in model.metadata if entry.name in (name, name.encode())]


def _head(model: Any, outside: bool) -> tuple[bytearray, dict[int, Any]]:
    """Return the flatbuffer with placeholders, and the buffers that those stand for.

    Saved files hold a checksum of this, so the same model must always give the same bytes.
    """
    filled = {i: buffer for i, buffer in enumerate(model.buffers) if buffer.data is not None}
    large = {i: buffer.data for i, buffer in filled.items() if buffer.data.nbytes > _TINY}
    for index, buffer in filled.items():
        if index not in large:
            buffer.data = next(_chunks(_array(buffer.data)))
        elif outside:
            buffer.size = buffer.data.nbytes
            buffer.offset = 1  # a field that holds 0 would not be stored, and could not be patched
            buffer.data = None
        else:
            buffer.data = np.zeros(1, np.uint8)
    return _pack(model), large


def _pack(model: Any) -> bytearray:
    builder = packages.extra("flatbuffers").Builder(1 << 16)
    for buffer in model.buffers:
        buffer.Pack = _aligning(buffer)
    builder.Finish(model.Pack(builder), IDENTIFIER)
    return bytearray(builder.Output())


def _aligning(buffer: Any) -> Callable[[Any], int]:
    """Return a `Pack` method that aligns the data. The schema asks for that, but its Python code does not."""
    pack = buffer.Pack

    def aligned(builder: Any) -> int:
        if buffer.data is not None:
            builder.Prep(_ALIGNMENT, len(buffer.data))
        return pack(builder)

    return aligned


class _Store:
    """Appends arrays to a file. Equal ones are stored once."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self._places: dict[tuple[int, int], list[int]] = {}

    def add(self, array: np.ndarray) -> int:
        """Store `array` unless an equal one is there, and return the offset at which its bytes start."""
        similar = self._places.setdefault((array.nbytes, zlib.crc32(next(_chunks(array)).data)), [])
        found = next((place for place in similar if self._holds(place, array)), None)
        end = self.file.seek(0, os.SEEK_END)
        if found is not None:
            return found
        padding = bytes(-(end + 4) % _ALIGNMENT)  # which aligns what follows the 4 bytes of the length
        self.file.write(padding + struct.pack("<I", array.nbytes % 2**32))
        similar.append(self.file.tell())
        for chunk in _chunks(array):
            self.file.write(chunk.data)
        return similar[-1]

    def _holds(self, place: int, array: np.ndarray) -> bool:
        self.file.seek(place)
        return all(self.file.read(chunk.size) == chunk.tobytes() for chunk in _chunks(array))


def _checksum(file: BinaryIO, length: int) -> int:
    """Return the CRC-32 of the first `length` bytes, and leave the file at their end.

    They are read in chunks, since a mapping would count towards the peak memory.
    """
    file.seek(0)
    checksum = 0
    for start in range(0, length, _CHUNK):
        checksum = zlib.crc32(file.read(min(_CHUNK, length - start)), checksum)
    return checksum


class ForeignFile(FormatError):
    """A .tflite file that does not end as ours do."""


def verify(contents: bytes | mmap.mmap, name: str) -> None:
    """Check that the model is as we wrote it, before any native code reads the file.

    Another tool may have added metadata, and files in the archive.
    """
    if contents[4:8] != IDENTIFIER or len(contents) < _TRAILER.size:
        raise FormatError(f"{name} is not a .tflite file")
    files = packed_files(contents, name)
    end = _end_of_trailer(contents)
    if end is not None:
        length, checksum, _ = _TRAILER.unpack(contents[end - _TRAILER.size : end])
        if checksum != zlib.crc32(memoryview(contents)[:length]):
            raise FormatError(f"{name} is damaged: its checksum does not match")
        if end < len(contents) and not files:
            raise ForeignFile(f"{name} is damaged: what follows the model is no whole zip archive")
        return
    is_whole = _is_whole_after_repacking(contents, has_archive=bool(files))
    if is_whole is None and contents[-len(_MARK) :] != _MARK:
        raise ForeignFile(f"{name} is truncated, was changed by another tool, or is not from hlo-export")
    if is_whole is None:
        raise FormatError(f"{name} is damaged: its checksum does not match")
    if not is_whole:
        raise ForeignFile(f"{name} is damaged, or another tool changed more than its metadata")


def _end_of_trailer(contents: bytes | mmap.mmap) -> int | None:
    """The mark is also found elsewhere, but only the trailer says where it lies."""
    place = len(contents)
    while (place := contents.rfind(_MARK, _TRAILER.size, place)) >= 0:
        end = place + len(_MARK)
        if _TRAILER.unpack(contents[end - _TRAILER.size : end])[0] == end - _TRAILER.size:
            return end
    return None


def _is_whole_after_repacking(contents: bytes | mmap.mmap, has_archive: bool) -> bool | None:
    """Return whether the file passes the second checksum, or None if it is no repacked one."""
    if contents.find(_CONTENT_MARK) < 0:
        return None
    try:
        model = packages.schema().ModelT.InitFromPackedBuf(contents)
        starts = [
            b"" if each.data is None else bytes(each.data[: len(_CONTENT_MARK)]) for each in model.buffers
        ]
        last = starts.index(_CONTENT_MARK)
        if last == len(model.buffers) - 1 and not has_archive:
            return None  # nothing was added, so it has only lost its end
        (stated,) = struct.unpack("<I", model.buffers[last].data[len(_CONTENT_MARK) :])
        model.buffers = [*model.buffers[:last], _blank_checksum()]
        model.metadata = [entry for entry in model.metadata if entry.buffer <= last]
        head, large = _head(model, outside=False)
    except Exception:  # flatbuffers' readers fail in many ways
        return None
    checksum, replaceable = zlib.crc32(head), _buffers_named(model, STANDARD_METADATA)
    for index, array in large.items():
        if index not in replaceable:
            checksum = zlib.crc32(array.data, checksum)
    return checksum == stated


class _Reader(io.RawIOBase):
    """`BytesIO` would copy a whole mapping."""

    def __init__(self, contents: bytes | mmap.mmap) -> None:
        self._contents, self._place = contents, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(offset + (0, self._place, len(self._contents))[whence], 0)
        return self._place

    def read(self, size: int = -1) -> bytes:
        data = self._contents[self._place : None if size < 0 else self._place + size]
        self._place += len(data)
        return data


def packed_files(contents: bytes | mmap.mmap, name: str) -> dict[str, bytes]:
    """Return the files in the zip archive that follows the model, if there is one."""
    if contents[-len(_MARK) :] == _MARK:
        return {}
    file = _Reader(contents)
    try:
        if not zipfile.is_zipfile(file):
            return {}
        with zipfile.ZipFile(file) as archive:
            return {each.filename: archive.read(each) for each in archive.infolist() if not each.is_dir()}
    except Exception as error:  # as does zipfile
        raise FormatError(f"{name} is damaged: its zip archive cannot be read: {error}") from error
