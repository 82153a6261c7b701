"""Reading pictures, sounds and texts, as users have them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hlo_export.errors import FormatError, InputError
from hlo_export.interface.formats import user_path
from lowering.library.extras import optional

PICTURE_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .webp .avif .bmp .gif .tif .tiff .ppm .pgm .heic .heif".split()
SOUND_SUFFIXES = ".wav .flac .ogg .oga .opus .mp3 .aif .aiff .m4a .aac".split()
_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")  # some others run programs
_WRONG_LENGTH = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")  # libsndfile only notes it
_STREAMED_LENGTH = 0x7F000000  # a program that writes to a pipe states at least this


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise FormatError(f"{path} does not exist") from None
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error
    with file:
        yield file


def picture(source: Any) -> np.ndarray:
    """Return upright RGB pixels, (height, width, 3), from those, a path or an image of Pillow's."""
    if isinstance(source, str | os.PathLike):
        return _picture_file(user_path(source))
    if hasattr(source, "getexif"):
        return _pixels(source)
    pixels = np.asarray(source)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
        raise InputError(
            "a picture is a path, an image of Pillow's, or uint8 RGB pixels of shape (height, width, 3), "
            f"but this is {pixels.dtype}{list(pixels.shape)}"
        )
    return pixels


def _picture_file(path: Path) -> np.ndarray:
    pillow = optional("PIL.Image", "tasks")
    known = [name for name in _PICTURE_FORMATS if name in pillow.registered_extensions().values()]
    with _opened(path) as file:
        try:
            pillow.open(file, formats=known).verify()  # loading a PNG does not test its checksums
            file.seek(0)
            return _pixels(pillow.open(file, formats=known))
        except pillow.UnidentifiedImageError:
            raise FormatError(f"{path} is damaged, or is no picture in {', '.join(known)}") from None
        except Exception as error:  # Pillow's decoders fail in many ways
            raise FormatError(f"{path} is not a readable picture: {error}") from error


def _pixels(image: Any) -> np.ndarray:
    """Transparency is dropped, as in transformers' pipelines."""
    image = optional("PIL.ImageOps", "tasks").exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() >= 2**16:
            raise InputError("its values have more than 16 bits, and no known range; save it with 8 or 16")
        return np.repeat((levels >> 8).astype(np.uint8)[..., None], 3, axis=2)
    return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def stretched(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """As MediaPipe scales a picture: bilinearly from its first pixel on, and without antialiasing."""
    pillow = optional("PIL.Image", "tasks")
    down, across = pixels.shape[0] / height, pixels.shape[1] / width
    padded = pillow.fromarray(np.pad(pixels, ((0, 1), (0, 1), (0, 0)), "edge"))
    matrix = (across, 0, (1 - across) / 2, 0, down, (1 - down) / 2)
    return np.array(
        padded.transform((width, height), pillow.Transform.AFFINE, matrix, pillow.Resampling.BILINEAR)
    )


def sound(path: Path, rate: int | None) -> tuple[np.ndarray, int]:
    """Return mono samples and their rate, which is the file's own unless one is given."""
    soundfile, soxr = (optional(name, "tasks") for name in ("soundfile", "soxr"))
    with _opened(path) as file:
        try:
            with soundfile.SoundFile(file) as opened:
                frames, own_rate = opened.read(dtype="float32", always_2d=True), opened.samplerate
                lengths = _WRONG_LENGTH.search(opened.extra_info)
        except soundfile.SoundFileError as error:
            reason = getattr(error, "error_string", error)
            raise FormatError(f"{path} is not a readable sound file: {reason}") from error
    if lengths and int(lengths[2]) + 1 < int(lengths[1]) < _STREAMED_LENGTH:
        raise FormatError(f"{path} is cut short: it has {lengths[2]} of its {lengths[1]} bytes of sound")
    if not len(frames):
        raise FormatError(f"{path} holds no sound")
    samples = frames.mean(1)
    return (samples, own_rate) if rate in (None, own_rate) else (soxr.resample(samples, own_rate, rate), rate)


def text(path: Path) -> str:
    with _opened(path) as file:
        return decoded(file.read(), str(path))


def decoded(data: bytes, name: str) -> str:
    """Windows' tools write UTF-16, or put a mark before UTF-8."""
    try:
        found = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError as error:
        raise FormatError(f"{name} is not a text in UTF-8: {error}") from error
    if "\0" in found:
        raise FormatError(f"{name} is not a text in UTF-8: it has a zero byte")
    return found.replace("\r\n", "\n").replace("\r", "\n")
