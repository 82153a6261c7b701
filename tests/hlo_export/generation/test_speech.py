import functools
import gc
import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers as hf

import hlo_export
from hlo_export import CaptureError, ExportError, InputError, export_for_generation, generate, transcribe
from hlo_export.generation import packed, recordings, whisper
from hlo_export.generation.contract import Notes, Sound
from hlo_export.generation.decoding import steps_of
from tests.harness.language_models import built as built_for_text
from tests.harness.language_models import tokenizer
from tests.harness.speech_models import END, FIRST_TIME, MODELS, RATE, built, features_of, sound
from tests.hlo_export.generation.test_commands import run

RELEASED = Path(__file__).parents[2] / "fixtures" / "speech-v1.tflite"
pytestmark = [
    pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning"),
    pytest.mark.filterwarnings("ignore:the text from"),  # random weights seldom come to an end
]


@functools.cache
def exported(name):
    model, extractor = built(name)
    kind = hf.WhisperProcessor if name == "whisper" else hf.Wav2Vec2Processor
    programs = export_for_generation(model, max_length=32, processor=kind(extractor, tokenizer()))
    return model, extractor, programs, hlo_export.to_tflite(programs)


def text_of(tokens):
    return tokenizer().decode([token for token in tokens if token < FIRST_TIME], skip_special_tokens=True)


@pytest.mark.parametrize("length", [1, 7000, RATE, RATE + 1, 30720, 30879, 80123])
def test_whispers_spectrogram_is_the_extractors(length):
    _, extractor, _, edge = exported("whisper")
    features = recordings.features_of(steps_of(edge), Notes.of(edge.signatures["decode"]))
    samples = sound(length)
    got = (features.of_recording if length > RATE else features.of_window)(samples)
    np.testing.assert_allclose(got, features_of(extractor, samples), atol=1e-4)


@pytest.mark.parametrize(
    ("length", "settings"),
    [
        (9000, {}),
        (9000, {"return_timestamps": True}),
        (RATE + 500, {}),
        (70000, {}),
        (70000, {"language": "de", "task": "translate", "repetition_penalty": 1.5}),
        (70000, {"condition_on_prev_tokens": True}),
        (50000, {"max_new_tokens": 9}),
        (50000, {"max_length": 8}),
        (50000, {"sequence_bias": [[[END], 4.0]]}),
    ],
    ids=str,
)
def test_whisper_follows_timestamps_as_transformers_does(length, settings):
    model, extractor, _, edge = exported("whisper")
    for seed in range(3):
        samples, pieces = sound(length, seed), []
        features = features_of(extractor, samples)
        wanted = model.generate(features, return_segments=True, **settings)
        result = transcribe(edge, samples, stream=pieces.append, **settings)
        assert result["text"] == text_of(tokens := wanted["sequences"][0].tolist())
        assert "".join(pieces) == result["text"].lstrip()
        if length > RATE:
            for source in (samples, features):
                assert generate(edge, None, source=source, **settings)[0].tolist() == tokens


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "stored"),
    [("whisper", {"do_sample": True}), ("moonshine", {"language": "de", "return_timestamps": True})],
)
def test_stored_settings_that_transformers_does_not_read_change_nothing(name, stored):
    model, extractor = built(name)
    vars(model.generation_config).update(stored)
    edge = hlo_export.to_tflite(export_for_generation(model, max_length=32, processor=extractor))
    wanted = model.generate(features_of(extractor, sound(9000)), max_new_tokens=9)[0, -9:]
    assert generate(edge, None, source=sound(9000), max_new_tokens=9)[0].tolist() == wanted.tolist()


def test_chunks_have_the_times_of_transformers_segments():
    model, extractor, _, edge = exported("whisper")
    segments = model.generate(features_of(extractor, sound(60000)), return_segments=True)["segments"][0]
    wanted = [
        {"timestamp": (round(float(each["start"]), 2), round(float(each["end"]), 2)), "text": text}
        for each in segments
        if (text := text_of(each["tokens"].tolist()))
    ]
    assert len(wanted) > 3
    assert transcribe(edge, sound(60000), return_timestamps=True)["chunks"] == wanted


def test_a_window_that_ends_at_its_start_is_not_repeated():
    assert whisper.split([9, 9, 1], 9, 0, 100)[1] == 100


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in MODELS if name != "whisper"])
def test_other_models_take_a_sound_of_any_length(name):
    model, extractor, programs, edge = exported(name)
    limits = Notes.of(edge.signatures["decode"]).sound
    for artifact, length in ((edge, limits.least + 200), (edge, 5003), (edge, limits.most), (programs, 9001)):
        samples = sound(length)
        wanted = model.generate(features_of(extractor, samples), max_new_tokens=12)[0, 1:].tolist()
        assert generate(artifact, None, source=samples, max_new_tokens=12)[0].tolist() == wanted
    assert transcribe(edge, sound(1), max_new_tokens=2).keys() == {"text"}
    assert transcribe(edge, np.zeros(3000), max_new_tokens=2).keys() == {"text"}


def test_moonshine_encodes_only_the_sound_that_there_is():
    encode = exported("moonshine")[3]["encode"]
    assert [encode.run(sound(n)[None])[0].shape[2] for n in (895, RATE, 10 * RATE)] == [1, 40, 415]


def test_a_sound_that_is_too_long_for_the_encoder_is_cut_at_pauses():
    model, _, _, edge = exported("moonshine")
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 70 * RATE).astype(np.float32)
    for pause in (21, 44):
        samples[pause * RATE : pause * RATE + 3200] = 0
    pieces = np.split(samples, [21 * RATE + 1600, 44 * RATE + 1600])
    tokens = [model.generate(torch.tensor(piece)[None], max_new_tokens=5)[0] for piece in pieces]
    wanted = tokenizer().decode(torch.cat(tokens), skip_special_tokens=True)
    assert transcribe(edge, samples, max_new_tokens=5) == {"text": wanted}


@pytest.mark.parametrize("length", [1, 100, 101, 126, 1000])
def test_the_pieces_of_a_sound_cover_it(length):
    pieces = [
        range(length)[part] for part in recordings.cut_at_pauses(sound(length), Sound(50, 1, 100, 1, 1))
    ]
    assert [place for piece in pieces for place in piece] == list(range(length))
    assert all(min(length, 25) <= len(piece) <= 100 for piece in pieces)


def test_litert_keeps_the_buffers_that_xnnpack_remembers():
    """About one source in a thousand was otherwise read as silence, if it was longer than the last."""
    edge = exported("moonshine")[3]
    keys = edge["encode"].run_in_place({"source": sound(2000)[None]}, {})["cross_cache_k_0"]
    buffer = weakref.ref(keys.buffer)
    del keys
    assert buffer() is not None


def test_litert_ends_without_a_word(capfd):
    transcribe(RELEASED, sound(900), max_new_tokens=1)
    gc.collect()
    assert "INFO" not in capfd.readouterr().err


def test_a_long_stream_of_bytes_gives_whole_characters():
    text, pieces, lengths = " Grüße, 世界 and more. " * 40, [], []

    def decode(tokens):
        lengths.append(len(tokens))
        return bytes(tokens).decode(errors="replace")

    stream = packed.TextStream(decode, pieces.append)
    for byte in text.encode():
        stream(byte)
    stream.finish()
    assert "".join(pieces) == text.lstrip()
    assert max(lengths) < 80


def test_a_text_that_reaches_its_limit_is_named():
    with pytest.warns(UserWarning, match="from 0 s to 2 s stops at the limit of 31 tokens"):
        transcribe(exported("moonshine")[3], sound(2 * RATE), suppress_tokens=[2])


@pytest.mark.slow
def test_a_moonshine_checkpoint_needs_nothing_but_its_folder(tmp_path):
    model, extractor = built("moonshine")
    for part in (model, extractor, tokenizer()):
        part.save_pretrained(tmp_path)
    soundfile.write(talk := tmp_path / "talk.wav", sound(20000), RATE, "FLOAT")
    tokens = model.generate(features_of(extractor, sound(20000)), max_new_tokens=9)[0]
    wanted = tokenizer().decode(tokens, skip_special_tokens=True)
    run("export", tmp_path, "-o", file := tmp_path / "moonshine.tflite", "--task", "generation", "--verify")
    assert run("generate", file, talk, "--max-new-tokens", 9) == wanted.lstrip()
    assert "prompt=1" in run("verify", file, tmp_path)
    programs = export_for_generation(type(model).from_pretrained(tmp_path), max_length=16)
    assert transcribe(hlo_export.to_tflite(programs), talk, max_new_tokens=9) == {"text": wanted}


@pytest.mark.sampled
@pytest.mark.parametrize("mode", ["dynamic_int8", "float16"])
def test_the_spectrogram_is_never_quantised(mode):
    _, extractor, programs, _ = exported("whisper")
    got = hlo_export.to_tflite(programs, quantize=mode)["features"].run(sound(RATE)[None])[0]
    np.testing.assert_allclose(got, features_of(extractor, sound(RATE)), atol=1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("output", ["whisper.tflite", pytest.param("bundles", marks=pytest.mark.slow)])
def test_the_commands_transcribe_a_sound_file(output, tmp_path):
    model, extractor = built("whisper")
    for part in (model, extractor, tokenizer()):
        part.save_pretrained(tmp_path)
    for _ in range(1 + (output == "bundles")):  # an earlier folder is replaced
        run("export", tmp_path, "-o", file := tmp_path / output, "--task", "generation")
    soundfile.write(talk := tmp_path / "talk.wav", np.stack([sound(50000)] * 2, 1), 22050, "FLOAT")
    features = features_of(extractor, soxr.resample(sound(50000), 22050, RATE))
    wanted = text_of(model.generate(features)[0].tolist())
    assert run("generate", file, talk) == wanted.lstrip()
    assert json.loads(run("run", file, talk, "--json")) == {"text": wanted} == transcribe(file, talk)
    assert transcribe(file, sound(50000), sampling_rate=22050) == {"text": wanted}
    chunks = transcribe(file, talk, return_timestamps=True)["chunks"]
    lines = run("generate", file, talk, "--timestamps").splitlines()
    assert [tuple(map(float, line.split()[:2])) for line in lines] == [each["timestamp"] for each in chunks]
    assert "prompt=1" in run("verify", file, tmp_path)
    assert "not a readable sound file" in run("generate", file, tmp_path / "config.json", status=1)
    assert "no encoder-decoder" in run("export", tmp_path, "-o", tmp_path / "x.litertlm", status=1)


@pytest.mark.parametrize(
    ("length", "wanted"),
    [(9000, "ѝѝEзѝѝѝwѝНtэѝНt-ѝѝНѝtўѝНtѝ"), (70000, "DDDээDНvtFDѝммммНEмѝ$tEѝѝ$tНt$мѝѝѝІѝDDDDѝммЍD")],  # noqa: RUF001
    ids=["short", "long"],
)
def test_a_released_file_that_takes_a_spectrogram_still_transcribes(length, wanted, tmp_path):
    """The fixture holds a tiny Whisper with its processor, and transformers gave these texts."""
    soundfile.write(tmp_path / "talk.wav", sound(length), RATE, "FLOAT")
    assert run("generate", RELEASED, tmp_path / "talk.wav") == wanted


@pytest.mark.parametrize(
    ("name", "given", "options", "message"),
    [
        ("whisper", np.zeros(0), {}, "is empty"),
        ("whisper", np.zeros(9, np.int16), {}, "floats from -1 to 1"),
        ("whisper", np.zeros((99, 2)), {}, "one channel"),
        ("whisper", np.array([0, np.nan]), {}, "not finite"),
        ("whisper", np.zeros(9), {"sampling_rate": 44.1}, "in hertz"),
        ("whisper", np.zeros(9), {"language": "xx"}, "one that the model has"),
        ("whisper", np.zeros(9), {"return_timestamps": "word"}, "not words"),
        ("whisper", "missing.wav", {}, "does not exist"),
        ("moonshine", np.zeros(9), {"return_timestamps": True}, "gives no timestamps"),
        ("moonshine", np.zeros(9), {"language": "de"}, "no choice of language"),
        ("moonshine", np.zeros(9), {"task": "translate"}, "no choice of task"),
    ],
)
def test_bad_calls(name, given, options, message):
    with pytest.raises(ExportError, match=message):
        transcribe(exported(name)[3], given, **options)


def test_samples_need_a_feature_extractor():
    programs = export_for_generation(built_for_text("whisper"), max_length=8)
    with pytest.raises(InputError, match="has no feature extractor"):
        generate(programs, None, source=sound(900))


class Louder(hf.WhisperFeatureExtractor):
    def __call__(self, samples, **options):
        return super().__call__(2 * samples, **options)


@pytest.mark.parametrize(
    ("extractor", "message"),
    [
        (hf.SeamlessM4TFeatureExtractor, "of an unknown kind"),
        (Louder, "of an unknown kind"),
        (hf.WhisperFeatureExtractor, r"gives \[1, 80, 3000\], but it takes \[1, 16, 100\]"),
    ],
)
def test_other_features_are_refused(extractor, message):
    with pytest.raises(CaptureError, match=message):
        export_for_generation(built("whisper")[0], max_length=8, processor=extractor())


def test_an_encoder_that_takes_only_whole_frames_is_refused():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["num_key_value_heads"] = 2
    config = hf.MoonshineStreamingConfig(
        vocab_size=9, encoder_config=sizes | {"sliding_windows": [[4, 2]]}, **sizes
    )
    with pytest.raises(CaptureError, match="does not take sounds of every length"):
        export_for_generation(hf.MoonshineStreamingForConditionalGeneration(config).eval(), max_length=8)
