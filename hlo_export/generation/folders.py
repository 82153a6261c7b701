"""A folder with a bundle for each program of a model that generates."""

import os
from collections.abc import Mapping
from pathlib import Path

from hlo_export.artifacts import bundle
from hlo_export.artifacts.program import Program
from hlo_export.generation.contract import DECODE, EMBED, ENCODE, PREFILL
from hlo_export.interface.atomic import atomic_folder
from hlo_export.interface.formats import FolderFormat
from hlo_export.interface.signature import FEATURES, LOOKAHEAD


def _parts(folder: Path) -> set[Path]:
    encode, prefill, decode = (bundle.parts(folder / name) for name in (ENCODE, PREFILL, DECODE))
    if not (prefill and decode):  # an autoencoder's bundles may be called encode and decode too
        return set()
    others = (bundle.parts(folder / name) for name in (FEATURES, EMBED, LOOKAHEAD))
    return encode.union(prefill, decode, *others)


GENERATION_FOLDER = FolderFormat("a folder for generation", "", _parts)


def save(programs: Mapping[str, Program], path: str | os.PathLike[str]) -> None:
    """An earlier folder stays whole until all the programs are written."""
    with atomic_folder(path, GENERATION_FOLDER) as folder:
        for name, program in programs.items():
            program.save(folder / name)
