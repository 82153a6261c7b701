import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from click.testing import CliRunner

from hlo_export import generate
from hlo_export.cli import main
from hlo_export.generation.contract import Notes
from hlo_export.interface.signature import Signature
from tests.harness.language_models import built, tokenizer

# In a process of its own, since the runtime aborts on a file that it does not like.
CHAT = """
import sys, litert_lm as lm
engine = lm.Engine(sys.argv[1], backend=lm.Backend.CPU(thread_count=1), cache_dir=":memory")
with engine.create_conversation(sampler_config=lm.SamplerConfig(top_k=1, top_p=1.0, temperature=1.0)) as chat:
    print(ascii(str(chat.send_message(sys.argv[2], max_output_tokens=20))))
"""
QUESTION = "Why is the sky blue, and why is the grass green?"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def run(*args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)))
    assert result.exit_code == status, result.output
    return result.output if status else result.stdout.removesuffix("\n")


def checkpoint(name, folder):
    (model := built(name)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def answer(model):
    chat = tokenizer().apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True
    )
    prompt = torch.tensor([chat["input_ids"]])
    new = model.generate(prompt, do_sample=False, max_new_tokens=20)[0, prompt.shape[1] :]
    return tokenizer().decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "target"), [("gemma2", "cpu"), ("llama", "gpu")])
def test_litert_lm_chats_as_transformers_does(name, target, tmp_path):
    model, file = checkpoint(name, tmp_path), tmp_path / "chat.litertlm"
    run("export", tmp_path, "-o", file, "--max-length", 127, "--target", target)
    done = subprocess.run([sys.executable, "-c", CHAT, file, QUESTION], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stdout.splitlines()[-1] == ascii(answer(model))


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["chat.litertlm", "chat.tflite"])
def test_a_checkpoint_gives_the_same_bytes_wherever_it_lies(name, tmp_path):
    for folder in (tmp_path / "ann", tmp_path / "bob"):
        checkpoint("llama", folder)
        run("export", folder, "-o", folder / name, "--task", "generation", "--max-length", 8)
    data = (tmp_path / "ann" / name).read_bytes()
    assert data == (tmp_path / "bob" / name).read_bytes()
    assert b"site-packages" not in data


@pytest.mark.parametrize("name", ["generation-v1", "generation-v1.tflite"])
def test_a_released_artifact_for_generation_still_answers(name):
    """The fixtures hold a tiny Llama with its tokenizer, and transformers picked these tokens."""
    path = Path(__file__).parents[2] / "fixtures" / name
    assert generate(path, [4, 3, 6], max_new_tokens=8).tolist() == [[1, 1, 1, 1, 0, 12, 1, 8]]
    assert run("generate", path, "bad", "--max-new-tokens", 8) == "jf"


def test_run_continues_a_text_and_unpack_gives_the_tokenizer(tmp_path):
    path = Path(__file__).parents[2] / "fixtures" / "generation-v1.tflite"
    wanted = [{"generated_text": "bad" + run("generate", path, "bad", "--raw")}]
    assert json.loads(run("run", path, "bad", "--json")) == wanted
    run("unpack", path, "-o", tmp_path)
    assert hf.AutoTokenizer.from_pretrained(tmp_path)("bad").input_ids == [4, 3, 6]


def test_a_state_that_litert_lm_would_spoil_is_refused(tmp_path):
    checkpoint("lfm2", tmp_path)
    assert "convolution or state-space" in run("export", tmp_path, "-o", tmp_path / "x.litertlm", status=1)


@pytest.mark.slow
def test_a_folder_of_bundles_generates_and_converts(tmp_path):
    model = checkpoint("llama", tmp_path)
    for _ in range(2):
        run("export", tmp_path, "-o", tmp_path / "bundles", "--task", "Generation", "--max-length", 100)
    run("convert", tmp_path / "bundles", "-o", tmp_path / "chat.tflite")
    for artifact in ("bundles", "chat.tflite"):
        assert (
            run("generate", tmp_path / artifact, QUESTION, "--max-new-tokens", 20) == answer(model).lstrip()
        )
    assert "prefill" in run("inspect", tmp_path / "bundles")
    assert "left alone" in run("export", tmp_path, "-o", tmp_path, "--task", "generation", status=1)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("chat.tflite", ["--quantize", "dynamic_int8"]),
        ("chat.litertlm", []),
        ("chat.litertlm", ["--target", "gpu"]),
        ("bundles", []),
    ],
)
def test_verify_compares_with_the_checkpoint(name, flags, tmp_path):
    model = checkpoint("llama", tmp_path)
    run("export", tmp_path, "-o", tmp_path / name, "--task", "generation", "--max-length", 40, *flags)
    assert "prompt=32" in run("verify", tmp_path / name, tmp_path)
    torch.nn.init.normal_(model.lm_head.weight)
    model.save_pretrained(tmp_path)
    assert "MISMATCH" in run("verify", tmp_path / name, tmp_path, status=1)


def test_a_tokenizers_binary_files_are_kept():
    contents = {"source.spm": bytes(range(256)), "vocab.json": "é".encode()}
    notes = Notes(8, [2], []).with_files(contents)
    signature = Signature(None, (), (), (), None, generation=json.dumps(dataclasses.asdict(notes)))
    assert Notes.of(signature).contents() == contents
