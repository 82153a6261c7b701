"""From a checkpoint and a photograph to an answer: with the command, `ask` and LiteRT-LM."""

import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import hlo_export
from hlo_export.cli import main
from tests.harness.vision_language_models import built, processor_for
from tests.hlo_export.generation.test_commands import own_environment, run  # noqa: F401

QUESTION, NEW = "What is this?", 12
# In a process of its own, since the runtime aborts on a file that it does not like.
CHAT = """
import sys, litert_lm as lm
cpu, (file, question, *paths) = lm.Backend.CPU(thread_count=1), sys.argv[1:]
engine = lm.Engine(file, backend=cpu, vision_backend=cpu, max_num_images=2, cache_dir=":memory")
content = [*({"type": "image", "path": path} for path in paths), {"type": "text", "text": question}]
with engine.create_conversation() as chat:
    print(ascii(str(chat.send_message({"role": "user", "content": content}, max_output_tokens=12))))
"""


def checkpoint(name, folder):
    (model := built(name)).save_pretrained(folder)
    (processor := processor_for(name)).save_pretrained(folder)
    return model, processor


def photograph(path, height, width):
    Image.fromarray(
        np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8)
    ).save(path)
    return path


def answer(model, processor, paths):
    images = list(map(Image.open, paths))
    if processor.chat_template:
        content = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": QUESTION}]
        options = {
            "add_generation_prompt": True,
            "tokenize": True,
            "return_dict": True,
            "return_tensors": "pt",
        }
        inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
    else:
        text = {"text": QUESTION} if hasattr(processor, "image_token") else {}
        inputs = processor(images=images, **text, return_tensors="pt")
        inputs.pop("labels", None)
    start = inputs["input_ids"].shape[1] if "input_ids" in inputs else 1
    new = model.generate(**inputs, max_new_tokens=NEW)[0, start:]
    return processor.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize(
    "name",
    ["idefics3", *(pytest.param(x, marks=pytest.mark.sampled) for x in ("llava", "gemma3", "paligemma"))],
)
def test_a_question_about_photographs(name, tmp_path):
    (model, processor), file = checkpoint(name, tmp_path), tmp_path / "sees.tflite"
    run("export", tmp_path, "-o", file, "--task", "generation", "--max-length", 200)
    paths = [photograph(tmp_path / "wide.jpg", 20, 90), photograph(tmp_path / "square.png", 50, 45)]
    said = run("generate", file, QUESTION, "--image", paths[0], "--max-new-tokens", NEW)
    assert said == answer(model, processor, paths[:1]).lstrip()
    for images in (paths, []) if processor.chat_template else ():
        assert hlo_export.ask(file, QUESTION, image=images, max_new_tokens=NEW) == answer(
            model, processor, images and paths
        )
    assert "does not exist" in run("generate", file, QUESTION, "--image", tmp_path / "none.jpg", status=1)
    assert "max_length is 200" in run("generate", file, 20 * QUESTION, "--image", paths[1], status=1)
    assert "pixel_values" in run("verify", file, tmp_path)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "output"), [("trocr", "reads"), ("vit_gpt2", "reads.tflite"), ("blip", "reads.tflite")]
)
def test_a_photograph_is_read(name, output, tmp_path):
    (model, processor), file = checkpoint(name, tmp_path), tmp_path / output
    if name == "vit_gpt2":  # as published: with the processor's two parts only
        (tmp_path / "processor_config.json").unlink()
        processor.image_processor.save_pretrained(tmp_path)
    run("export", tmp_path, "-o", file, "--task", "generation", "--max-length", NEW + 1)
    wanted = answer(model, processor, [path := photograph(tmp_path / "line.png", 20, 90)])
    assert run("generate", file, path) == run("generate", file, "--image", path) == wanted.lstrip()
    assert json.loads(run("run", file, path, "--json")) == [{"generated_text": wanted}]
    assert "reads one picture" in run("generate", file, "--image", path, "--image", path, status=1)
    assert "pixel_values" in run("verify", file, tmp_path)


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "target"), [("llava", "cpu"), ("gemma3", "cpu"), ("idefics3", "gpu")])
def test_litert_lm_answers_as_transformers_does(name, target, tmp_path):
    (model, processor), file = checkpoint(name, tmp_path), tmp_path / "sees.litertlm"
    flags = ["-o", str(file), "--max-length", "200", "--target", target]
    said = CliRunner().invoke(main, ["export", str(tmp_path), *flags]).output
    assert "stretches each picture to 16 x 16" in said and "other tokens" not in said and file.exists(), said
    if name == "idefics3":
        processor.image_processor.do_image_splitting, processor.image_processor.do_resize = False, False
    paths = [photograph(tmp_path / "first.png", 16, 16), tmp_path / "second.png"]
    Image.open(paths[0]).rotate(90).save(paths[1])
    for images in (paths, []):
        done = subprocess.run(
            [sys.executable, "-c", CHAT, file, QUESTION, *images], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-2000:]
        assert done.stdout.splitlines()[-1] == ascii(answer(model, processor, images))
    run("verify", file, tmp_path)


@pytest.mark.parametrize(
    ("name", "target", "reason"),
    [
        ("paligemma", "cpu", "no chat template"),
        ("gemma3", "gpu", "in chunks"),
        ("trocr", "cpu", "no encoder-decoder"),
    ],
)
def test_what_litert_lm_cannot_take_is_refused(name, target, reason, tmp_path):
    checkpoint(name, tmp_path)
    assert reason in run("export", tmp_path, "-o", tmp_path / "sees.litertlm", "--target", target, status=1)
