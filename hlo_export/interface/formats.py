"""Where an artifact may be saved: under a name that does not lie, and over nothing but its own kind."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from hlo_export.errors import ExportError

LITTER = ".DS_Store"  # Finder leaves one in each folder that it shows
_OUR_SUFFIXES = {
    ".tflite": "to_tflite(program).save",
    ".litertlm": "hlo-export export CHECKPOINT",
    ".savedmodel": "to_saved_model",
    ".mlirbc": "hlo-export export, or Program.bytecode",
    ".mlir": "hlo-export export, or Program.text",
    ".npy": "hlo-export run",
    ".npz": "hlo-export run",
}
# A list, since a name such as `resnet18.a1_in1k` or `Qwen2.5` has a dot but promises no format.
_OTHER_SUFFIXES = """
    .onnx .ort .pte .ptl .pt .pt2 .pth .ckpt .torchscript .jit .safetensors .gguf .ggml .pkl .pickle .joblib
    .mlpackage .mlmodel .mlmodelc .coreml .engine .plan .trt .pb .pbtxt .h5 .hdf5 .keras .tfjs .task .vmfb
    .dlc .rknn .hef .ncnn .param .mnn .nb .om .kmodel .caffemodel .pdmodel .nemo .msgpack .so .dll .dylib
    .wasm .zip .tar .gz .tgz .bz2 .xz .zst .7z .json .jsonl .xml .yaml .yml .toml .txt .md .html .pdf .csv
    .tsv .xlsx .parquet .mat .png .jpg .jpeg .bmp .tif .tiff .wav .mp3 .flac .mp4 .py .ipynb .js .c .cc .cpp
    .h
""".split()


class SaveError(ExportError, OSError):
    """An artifact could not be written."""


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded, which no shell does in `--output=~/net` or in a Python string."""
    return Path(os.path.expanduser(path))


def suffix_of(path: str | os.PathLike[str]) -> str:
    """The suffix in lower case. Unlike for pathlib, the name `.tflite` has one."""
    _, dot, ending = Path(path).name.rpartition(".")
    return f".{ending.strip().lower()}" if dot else ""


@dataclass(frozen=True)
class Format:
    name: str  # as messages call it
    suffix: str  # empty if it has none of its own

    def target(self, path: str | os.PathLike[str]) -> Path:
        """Where a save to `path` lands. Raises `SaveError` if the name promises another format."""
        suffix = suffix_of(path)
        opening = f"cannot write {self.name} to {os.fspath(path)}"
        ending = f"end the name with {self.suffix}" if self.suffix else "leave out the suffix"
        if suffix in _OTHER_SUFFIXES and suffix != self.suffix:
            raise SaveError(f"{opening}: hlo-export writes no {suffix} files\n  fix: {ending}")
        if suffix in _OUR_SUFFIXES and suffix != self.suffix:
            raise SaveError(
                f"{opening}: {suffix} is another format\n"
                f"  fix: {ending}, or write that format with {_OUR_SUFFIXES[suffix]}"
            )
        return Path(os.path.realpath(user_path(path)))

    def require_replaceable(self, target: Path) -> None:
        """Raise `SaveError` if a save would destroy anything but an earlier one."""
        try:
            problem = self._problem(target) if target.exists() else None
        except OSError as error:
            raise SaveError(f"cannot write {target}: {error.strerror}") from error
        if problem:
            raise SaveError(f"{target} {problem}, so it is left alone; choose another path")

    def _problem(self, existing: Path) -> str | None:
        raise NotImplementedError


@dataclass(frozen=True)
class FileFormat(Format):
    magic: bytes = b""
    offset: int = 0  # of the magic

    def _problem(self, existing: Path) -> str | None:
        if not existing.is_file() or not self._is_earlier_save(existing):
            return f"exists and is not {self.name}"
        return None if os.access(existing, os.W_OK) else "is read-only"

    def _is_earlier_save(self, file: Path) -> bool:
        """The suffix is enough, so that a damaged file can be written again. `tempfile` makes empty ones."""
        if suffix_of(file) == self.suffix or file.stat().st_size == 0:
            return True
        with file.open("rb") as opened:
            opened.seek(self.offset)
            return bool(self.magic) and opened.read(len(self.magic)) == self.magic


@dataclass(frozen=True)
class FolderFormat(Format):
    parts: Callable[[Path], Collection[Path]]  # the files and folders in there that a save may replace

    def _problem(self, existing: Path) -> str | None:
        if not existing.is_dir():
            return f"exists and is not {self.name}"
        parts = self.parts(existing)
        for entry in existing.rglob("*"):
            if entry not in parts and entry.name != LITTER:
                return f"holds {entry.relative_to(existing)}, which is no part of {self.name}"
        return None


TFLITE = FileFormat("a TFLite file", ".tflite", b"TFL3", offset=4)
LITERTLM = FileFormat("a LiteRT-LM file", ".litertlm", b"LITERTLM")
BYTECODE = FileFormat("StableHLO bytecode", ".mlirbc")
TEXT = FileFormat("MLIR text", ".mlir")
NPY = FileFormat("a .npy file", ".npy")
NPZ = FileFormat("a .npz file", ".npz")
