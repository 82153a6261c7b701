"""The tasks on text, against transformers' pipelines."""

import json
import zipfile

import pytest
import torch
import transformers
from ai_edge_litert.interpreter import Interpreter

import hlo_export
from tests.hlo_export.test_cli import own_environment, run  # noqa: F401

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the ferry from lis ##bon was late , . ! what a film".split()
TEXTS = ["The ferry from Lisbon was late.", "What a naïve 電影, Zoë!", "a"]
SIZES = {"vocab_size": len(WORDS), "initializer_range": 0.5, "pad_token_id": 0}
ENCODER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER |= {"max_position_embeddings": 26, **SIZES}
DECODER = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 26, **SIZES}
LABELS = {"id2label": {0: "O", 1: "B-place", 2: 'a "long"\nname'}}


def checkpoint(folder, kind, **config):
    torch.manual_seed(0)
    model_class = getattr(transformers, kind)
    model_class(model_class.config_class(**config)).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}).save_pretrained(folder)
    return str(folder)


def assert_alike(got, wanted):
    assert [{**each, "score": pytest.approx(float(each["score"]), abs=1e-4)} for each in wanted] == got


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    checkpoint(folder / "bert", "BertForSequenceClassification", **ENCODER, **LABELS)
    run("export", folder / "bert", "-o", folder / "net.tflite", "--task", "text-classification")
    return folder


def test_the_command_gives_what_the_pipeline_does(folder):
    pipeline, net = transformers.pipeline("text-classification", str(folder / "bert")), folder / "net.tflite"
    for text in TEXTS:
        assert_alike(json.loads(run("run", net, text, "--json")), pipeline(text))
    both = json.loads(run("run", net, TEXTS[0], "--pair", TEXTS[1], "--top-k", 3, "--json"))
    assert_alike(both, pipeline({"text": TEXTS[0], "text_pair": TEXTS[1]}, top_k=3))
    assert '  a "long"\\nname\n' in run("run", net, TEXTS[0], "--top-k", 3)
    assert Interpreter(str(net)).get_input_details()[0]["shape"][0] == 1
    assert "task: text-classification, 3 labels" in run("inspect", net)
    run("verify", net, folder / "bert")


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("RobertaForTokenClassification", {**ENCODER, **LABELS}),
        ("GPT2ForSequenceClassification", {**DECODER, "pad_token_id": None, "num_labels": 1}),
        *(
            pytest.param(
                "BertForSequenceClassification", {**ENCODER, "problem_type": x}, marks=pytest.mark.slow
            )
            for x in ("regression", "multi_label_classification")
        ),
    ],
)
def test_python_gives_it_too(kind, config, tmp_path):
    program = hlo_export.export_for_task(checkpoint(tmp_path, kind, **config))
    pipeline, edge = (
        transformers.pipeline(program.signature.task.name, str(tmp_path)),
        hlo_export.to_tflite(program),
    )
    assert any(map(pipeline, TEXTS))
    for text in TEXTS:
        assert_alike(hlo_export.predict(edge, text), pipeline(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_may_be_in_a_file(folder, tmp_path, encoding):
    (tmp_path / "A.TXT").write_text(TEXTS[1] + "\r\n", encoding)
    assert run("run", folder / "net.tflite", tmp_path / "A.TXT") == run(
        "run", folder / "net.tflite", TEXTS[1]
    )


def test_a_long_text_is_cut_with_a_warning(folder):
    assert "cut to 26 tokens" in run("run", folder / "net.tflite", "the ferry = late " * 99)


def test_the_labels_and_the_tokenizer_unpack(folder, tmp_path):
    (tmp_path / "mine.txt").write_text("kept")
    for _ in range(2):
        run("unpack", folder / "net.tflite", "-o", tmp_path)
    assert (tmp_path / "labels.txt").read_text() == 'O\nB-place\na "long" name\n'
    own, unpacked = (transformers.AutoTokenizer.from_pretrained(path) for path in (folder / "bert", tmp_path))
    assert unpacked(TEXTS) == own(TEXTS) and (tmp_path / "mine.txt").exists()
    (tmp_path / "labels.txt").write_text("translated")
    assert "left alone" in run("unpack", folder / "net.tflite", "-o", tmp_path, status=1)
    run("unpack", folder / "net.tflite", "-o", tmp_path, "--replace")
    with zipfile.ZipFile(folder / "net.tflite") as archive:
        assert archive.read("labels.txt") == (tmp_path / "labels.txt").read_bytes()


def test_nothing_is_unpacked_outside_the_folder(folder, tmp_path):
    (net := tmp_path / "net.tflite").write_bytes((folder / "net.tflite").read_bytes())
    with zipfile.ZipFile(net, "a") as archive:
        archive.writestr("../notes.txt", "text")
    assert "no plain name" in run("unpack", net, "-o", tmp_path / "assets", status=1)
    assert list(tmp_path.iterdir()) == [net]


def test_a_bundle_keeps_its_task_and_calibrates_on_lines_of_text(folder, tmp_path):
    (tmp_path / "lines.txt").write_text("\n\n".join(TEXTS), "utf-8")
    run("export", folder / "bert", "-o", tmp_path / "net", "--task", "text-classification")
    flags = ["--quantize", "float16", "--sample", tmp_path / "lines.txt"]
    assert "the samples" in run("convert", tmp_path / "net", "-o", tmp_path / "half.tflite", *flags)
    got, wanted = (
        hlo_export.predict(path, TEXTS[0])[0] for path in (tmp_path / "half.tflite", tmp_path / "net")
    )
    assert got == {**wanted, "score": pytest.approx(wanted["score"], abs=0.02)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task token-classification", "is for text-classification, not for token-classification"),
        ("--task text-classification --model-class AutoModel", "BertModel has no head"),
        ("--task text-classification --max-length 99", "only 26 positions"),
        ("--task text-classification --dim tokens=1:8", "a task has its own shapes"),
        ("--task text-classification --threshold 0", "is for object-detection"),
        ("--target mediapipe", "for tasks on pictures"),
    ],
)
def test_what_does_not_fit_is_refused(folder, tmp_path, flags, message):
    assert message in run("export", folder / "bert", "-o", tmp_path / "net.tflite", *flags.split(), status=1)


def test_a_checkpoint_without_a_tokenizer_is_refused(tmp_path):
    checkpoint(tmp_path, "BertForSequenceClassification", **ENCODER)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(hlo_export.ExportError, match="tokenizer"):
        hlo_export.export_for_task(tmp_path)
