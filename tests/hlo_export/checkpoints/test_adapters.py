import json

import pytest
import torch
import transformers as hf
from click.testing import CliRunner

from hlo_export import ExportError, export_for_generation, export_for_task, generate, to_tflite
from hlo_export.checkpoints import hugging_face
from hlo_export.cli import main
from tests.harness.language_models import built, tokenizer, tokens

peft = pytest.importorskip("peft")
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def run(*args):
    result = CliRunner().invoke(main, list(map(str, args)))
    assert result.exit_code == 0, result.output
    return result.stdout


def tuned(base, layers, **more):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False, **more)
    return peft.get_peft_model(base, config).eval()


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_model_is_merged_without_changing_it_or_its_tied_weights():
    config = hf.LlamaConfig(vocab_size=260, tie_word_embeddings=True, initializer_range=0.5, **SIZES)
    model, prompt = (
        tuned(hf.LlamaForCausalLM(config), ["o_proj", "lm_head"], task_type="CAUSAL_LM"),
        tokens(4),
    )
    before, wanted = model(prompt).logits, model.generate(prompt, max_new_tokens=8)[:, 4:]
    programs = export_for_generation(model, max_length=16)
    assert not any("lora" in name for name in programs["decode"].polymorphic.weights)
    assert torch.equal(generate(to_tflite(programs), prompt, max_new_tokens=8), wanted)
    assert torch.equal(model(prompt).logits, before)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_folder_with_added_tokens_and_its_bases_tokenizer(tmp_path):
    built("llama").save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(264, mean_resizing=False)
    (model := tuned(base, ["o_proj"], task_type="CAUSAL_LM")).save_pretrained(tmp_path / "tuned")
    run(
        "export",
        tmp_path / "tuned",
        "-o",
        file := tmp_path / "x.tflite",
        "--task",
        "generation",
        "--max-length",
        16,
    )
    prompt = torch.tensor([[1, 262, 9]])
    assert torch.equal(
        generate(file, prompt, max_new_tokens=8), model.generate(prompt, max_new_tokens=8)[:, 3:]
    )
    run("verify", file, tmp_path / "tuned")


@pytest.mark.parametrize(
    ("task", "kind", "name"),
    [
        ("text-classification", hf.AutoModelForSequenceClassification, "SEQ_CLS"),
        ("token-classification", hf.AutoModelForTokenClassification, "TOKEN_CLS"),
    ],
)
def test_a_head_with_its_own_number_of_classes(task, kind, name, tmp_path):
    hf.BertModel(hf.BertConfig(vocab_size=260, **SIZES)).save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    model = tuned(kind.from_pretrained(tmp_path / "base", num_labels=5), ["query"], task_type=name)
    model.save_pretrained(tmp_path / "tuned")
    ids = tokens(6)
    torch.testing.assert_close(
        hugging_face.load(str(tmp_path / "tuned")).model(ids).logits, model(ids).logits
    )
    for source in (model, tmp_path / "tuned"):
        assert len(export_for_task(source, task, max_length=16).signature.task.labels) == 5


def test_a_classifier_of_pictures_whose_base_has_another_head(tmp_path):
    config = hf.ViTConfig(image_size=8, patch_size=4, num_labels=7, **SIZES)
    hf.ViTForImageClassification(config).save_pretrained(tmp_path / "base")
    base = hf.ViTForImageClassification.from_pretrained(
        tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True
    )
    model, picture = tuned(base, "all-linear", modules_to_save=["classifier"]), torch.randn(1, 3, 8, 8)
    model.save_pretrained(tmp_path / "tuned")
    loaded = hugging_face.load(str(tmp_path / "tuned"))
    assert not loaded.untrained
    torch.testing.assert_close(loaded.model(picture).logits, model(picture).logits)


def test_an_embedder_and_an_adapter_of_another_class(tmp_path):
    hf.BertModel(hf.BertConfig(vocab_size=260, **SIZES)).save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    stages = [
        {"path": path, "type": f"models.{kind}"} for path, kind in (("", "Transformer"), ("pool", "Pooling"))
    ]
    (tmp_path / "base/pool").mkdir()
    (tmp_path / "base/modules.json").write_text(json.dumps(stages))
    (tmp_path / "base/pool/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    model = tuned(hf.AutoModel.from_pretrained(tmp_path / "base"), ["query"], task_type="FEATURE_EXTRACTION")
    model.save_pretrained(tmp_path / "tuned")
    tokenizer().save_pretrained(tmp_path / "tuned")
    run(
        "export",
        tmp_path / "tuned",
        "-o",
        file := tmp_path / "x.tflite",
        "--task",
        "embedding",
        "--max-length",
        8,
    )
    run("verify", file, tmp_path / "tuned")
    with pytest.raises(ExportError, match="does not fit BertForMaskedLM"):
        hugging_face.load(str(tmp_path / "tuned"), "BertForMaskedLM")


def test_a_learnt_prompt_is_refused():
    config = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    with pytest.raises(ExportError, match="cannot be merged"):
        export_for_generation(peft.get_peft_model(built("llama"), config).eval(), max_length=16)
