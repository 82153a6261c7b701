"""What the programs for generation take and return. The names are those that LiteRT-LM looks for."""

import base64
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from hlo_export.errors import ExportError, FormatError
from hlo_export.generation.settings import obeyed
from hlo_export.interface.signature import GENERATION, Signature
from lowering.ir import Module

ENCODE, PREFILL, DECODE = "encode", "prefill", "decode"
DRAFT = 3  # guessed tokens that `lookahead` takes after the known one
TOKENS, POSITIONS, MASK, LOGITS, SOURCE = "tokens", "input_pos", "mask", "logits", "source"
TEXT_LENGTH = "text_length"  # an input only where the rotary factors depend on it
# A decoder that sees has this program too. The names of its results, which the steps take, start alike.
EMBED, TOKEN_INPUT = "embed", "prompt_"
FEATURES, HAS_FEATURES = "prompt_features", "prompt_has_features"
EMBEDDINGS = "embeddings"  # all those and the tokens in one input, as LiteRT-LM takes them
POSITION_SHIFT, REACH = "prompt_position_shift", "prompt_reach"
NEW, CAPACITY, SOURCE_LENGTH = "new", "capacity", "source_length"  # the Dims
WINDOW_ROWS = "window_rows"  # the Dim of a cache that holds only the last of the `capacity` positions
SAMPLES, UNCLIPPED = "samples", "unclipped"  # ports of the program that computes a spectrogram
SOUND_LENGTH = "sound_length"  # the Dim of a source of samples or frames


@dataclasses.dataclass(frozen=True)
class Sound:
    """How a model for speech takes samples."""

    rate: int
    least: int  # in one call
    most: int
    frame: int  # in one step of the encoder's source
    hop: int  # between two such steps


@dataclasses.dataclass(frozen=True)
class Notes:
    """What `decode` carries besides its graph."""

    max_length: int
    stop: Sequence[int]
    start: Sequence[int]  # the prompt of an encoder-decoder that is given none
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the tokenizer's, by name
    binary_files: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the same, in base64
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # from its generation_config
    restart: int | None = None  # once a text is longer, its cache is computed anew
    sound: Sound | None = None
    window: int | None = None  # the most positions that a layer with `window_rows` reads for a token
    first: int | None = None  # the token with which the model's texts begin

    @classmethod
    def of(cls, signature: Signature) -> "Notes":
        if not signature.generation:
            raise ExportError(NOT_FOR_GENERATION)
        try:
            data = signature.parsed_generation
            stop, start = (list(map(int, data[key])) for key in ("stop", "start"))
            files, binary_files = dict(data["files"]), dict(data.get("binary_files", {}))
            settings = data.get("settings", json.loads(files.get("generation_config.json", "{}")))
            restart = int(data["restart"]) if data.get("restart") else None
            notes = cls(int(data["max_length"]), stop, start, files, binary_files, obeyed(settings), restart)
            if data.get("first") is not None:
                notes = dataclasses.replace(notes, first=int(data["first"]))
            notes = dataclasses.replace(notes, window=int(data["window"])) if data.get("window") else notes
            return dataclasses.replace(notes, sound=Sound(**data["sound"])) if data.get("sound") else notes
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise FormatError(f"the notes for generation are malformed: {error!r}") from error

    def contents(self) -> dict[str, bytes]:
        """Those of all its files, by name."""
        texts = {name: text.encode() for name, text in self.files.items()}
        return texts | {name: base64.b64decode(text) for name, text in self.binary_files.items()}

    def with_files(self, contents: Mapping[str, bytes]) -> "Notes":
        files, binary_files = {}, {}
        for name, data in contents.items():
            if name.endswith((".json", ".jinja", ".txt")):
                files[name] = data.decode()
            else:
                binary_files[name] = base64.b64encode(data).decode()
        return dataclasses.replace(self, files=files, binary_files=binary_files)

    def attached_to(self, module: Module) -> Module:
        text = json.dumps(dataclasses.asdict(self))
        return dataclasses.replace(module, metadata={**module.metadata, GENERATION: text})


NOT_FOR_GENERATION = (
    "this artifact was not exported for generation\n"
    "  fix: use export_for_generation, or in a shell, export with --task generation"
)
