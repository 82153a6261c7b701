"""Small, randomly initialised `transformers` models with dynamic sizes. `make test-models` runs them all."""

import pytest
import torch
import transformers as hf
from torch.export import Dim

import hlo_export

BATCH, TOKENS, TARGETS = (
    Dim("batch", min=1, max=4),
    Dim("tokens", min=1, max=40),
    Dim("targets", min=1, max=12),
)
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**LAYERS, "vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
PAIRED = {
    **{
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    },
    **{
        "d_model": 32,
        "vocab_size": 99,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 1,
    },
}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
SOUND = {**LAYERS, "conv_dim": [16] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, fixed):
        super().__init__()
        self.model, self.fixed = model, fixed

    def forward(self, **inputs):
        return self.model(**inputs, **self.fixed)[0]


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, (length + 1) // 2 :] = 0
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask}


def text(kind, settings, head=hf.AutoModel, **fixed):
    shapes = {name: {0: BATCH, 1: TOKENS} for name in ("input_ids", "attention_mask")}
    return kind, settings, head, fixed, shapes, tokens, [(2, 9), (1, 1), (3, 17), (4, 40)]


def decoder(kind, settings):
    return text(kind, settings, hf.AutoModelForCausalLM, use_cache=False)


def translator(kind, settings):
    def inputs(batch, length, targets):
        return {**tokens(batch, length), "decoder_input_ids": torch.randint(3, 99, (batch, targets))}

    *described, shapes, _, _ = text(kind, settings, hf.AutoModelForSeq2SeqLM, use_cache=False)
    return (
        *described,
        {**shapes, "decoder_input_ids": {0: BATCH, 1: TARGETS}},
        inputs,
        [(2, 9, 5), (1, 1, 1), (4, 40, 12)],
    )


def vision(kind, settings, step=32, head=hf.AutoModel, low=2, **fixed):
    sides = {axis: step * Dim(name, min=low, max=low + 4) for axis, name in ((2, "h"), (3, "w"))}

    def inputs(batch, h, w):
        return {"pixel_values": torch.randn(batch, 3, step * (low + h), step * (low + w))}

    return (
        kind,
        settings,
        head,
        fixed,
        {"pixel_values": {0: BATCH, **sides}},
        inputs,
        [(2, 1, 2), (1, 0, 0), (3, 4, 3)],
    )


def audio(kind, settings):
    shapes = {"input_values": {0: BATCH, 1: Dim("samples", min=1200, max=9000)}}
    sizes = [(2, 4000), (1, 1200), (3, 8999)]
    return (
        kind,
        settings,
        hf.AutoModel,
        {},
        shapes,
        lambda *shape: {"input_values": torch.randn(shape)},
        sizes,
    )


def batch_only(kind, settings, name, *shape):
    return (
        kind,
        settings,
        hf.AutoModel,
        {},
        {name: {0: BATCH}},
        lambda n: {name: torch.randn(n, *shape)},
        [(2,), (1,), (4,)],
    )


PATCHES = {**LAYERS, "image_size": 32, "patch_size": 8}
MODELS = [
    text("roberta", TEXT),
    text("distilbert", {"vocab_size": 99, "dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4}),
    text("albert", {**TEXT, "embedding_size": 16}),
    text("electra", {**TEXT, "embedding_size": 16}),
    text("mpnet", TEXT),
    text(
        "deberta-v2",
        {**TEXT, "relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]},
    ),
    text("modernbert", {**TEXT, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}),
    text("convbert", {**TEXT, "embedding_size": 32}),
    text("clip_text_model", TEXT),
    decoder("qwen3", DECODER),
    decoder("mistral", {**DECODER, "sliding_window": 6}),
    decoder("gemma2", {**DECODER, "sliding_window": 6}),
    decoder("phi", TEXT),
    decoder("gpt_neox", TEXT),
    decoder("opt", {**TEXT, "ffn_dim": 48, "word_embed_proj_dim": 32}),
    decoder("bloom", {"vocab_size": 99, "hidden_size": 32, "n_layer": 2, "n_head": 4}),
    decoder("falcon", TEXT),
    decoder("mixtral", {**DECODER, "num_local_experts": 3}),
    translator("bart", PAIRED),
    translator(
        "t5", {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    ),
    vision("regnet", {**STAGES, "embedding_size": 8, "groups_width": 8}),
    vision("convnextv2", STAGES),
    vision("poolformer", STAGES),
    vision("bit", {"hidden_sizes": [32, 64], "depths": [1, 1], "embedding_size": 16, "num_groups": 4}),
    vision(
        "efficientnet",
        {"width_coefficient": 0.2, "depth_coefficient": 0.2, "hidden_dim": 256, "initializer_range": 0.3},
    ),
    vision(
        "mobilevit",
        {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [4, 4, 8, 8, 8, 8, 16], "initializer_range": 0.3},
        64,
        low=1,
    ),
    vision("swin", {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 2}, 16),
    vision("pvt_v2", {**STAGES, "num_attention_heads": [1, 1, 1, 1]}),
    vision("dinov2", PATCHES, 8),
    vision("beit", {**PATCHES, "use_relative_position_bias": True}, 8, interpolate_pos_encoding=True),
    vision("siglip_vision_model", PATCHES, 8, interpolate_pos_encoding=True),
    vision(
        "yolos",
        {**PATCHES, "image_size": [32, 32], "num_detection_tokens": 3},
        8,
        hf.AutoModelForObjectDetection,
    ),
    vision(
        "glpn",
        {**STAGES, "num_attention_heads": [1, 1, 1, 1], "decoder_hidden_size": 8},
        32,
        hf.AutoModelForDepthEstimation,
    ),
    audio("hubert", SOUND),
    audio("wavlm", SOUND),
    audio("wav2vec2-conformer", {**SOUND, "conv_depthwise_kernel_size": 3}),
    batch_only(
        "audio-spectrogram-transformer",
        {**LAYERS, "max_length": 40, "num_mel_bins": 32},
        "input_values",
        40,
        32,
    ),
    batch_only("videomae", {**PATCHES, "num_frames": 4}, "pixel_values", 4, 3, 32, 32),
]


def built(kind, settings, head, fixed):
    return FirstOutput(head.from_config(hf.AutoConfig.for_model(kind, **settings)), fixed).eval()


@pytest.mark.sampled(one_in=19)
@pytest.mark.parametrize(
    ("kind", "settings", "head", "fixed", "shapes", "inputs", "sizes"),
    [pytest.param(*model, id=model[0]) for model in MODELS],
)
def test_matches_eager_on_xla_and_litert(kind, settings, head, fixed, shapes, inputs, sizes):
    model = built(kind, settings, head, fixed)
    program = hlo_export.export_to_stablehlo(model, (), inputs(*sizes[0]), dynamic_shapes=shapes)
    converted = hlo_export.to_tflite(program.bytecode())
    for given in (inputs(*size) for size in sizes[1:]):
        with torch.no_grad():
            wanted = model(**given)
        assert wanted.abs().max() > 0
        for run in (program, converted):
            torch.testing.assert_close(run(**given), wanted, rtol=0, atol=1e-3 * float(wanted.abs().max()))
