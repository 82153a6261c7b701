"""Tiny `transformers` models that read pictures, with random weights, and prompts for them."""

import tokenizers
import torch
import transformers as hf

VOCABULARY, PICTURE = 260, 259
PINPOINTS = [[16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER = {**_SIZES, "image_size": 16, "patch_size": 4}
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_TEXT = {**_SIZES, **_TOKENS, "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
_WINDOWED = {**_TEXT, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_ROTARY = {
    **_TEXT,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]},
}
_PATCHES = {"depth": 2, "hidden_size": 32, "out_hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_PATCHES |= {"patch_size": 2}
_READER = {**_TOKENS, "d_model": 24, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}


def _decoder(kind, text, vision, **more):
    token = hf.CONFIG_MAPPING[kind].attribute_map.get("image_token_id", "image_token_id")
    more |= {token: PICTURE, "tie_word_embeddings": False}
    return lambda: hf.AutoConfig.for_model(kind, text_config=dict(text), vision_config=dict(vision), **more)


def _pair(encoder, decoder):
    return hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        encoder, decoder, decoder_start_token_id=1
    )


CONFIGS = {
    "llava": _decoder("llava", _TEXT, _TOWER, vision_feature_layer=-1),
    "smolvlm": _decoder("smolvlm", _TEXT, _TOWER, pad_token_id=0),
    "idefics3": _decoder("idefics3", _TEXT, _TOWER, pad_token_id=0),
    "gemma3": _decoder("gemma3", _WINDOWED, _TOWER, mm_tokens_per_image=16),
    "gemma3_sliding": _decoder("gemma3", {**_TEXT, "sliding_window": 6}, _TOWER, mm_tokens_per_image=16),
    "paligemma": _decoder("paligemma", {**_WINDOWED, "model_type": "gemma2"}, _TOWER, projection_dim=32),
    "qwen2_vl": _decoder(
        "qwen2_vl", _ROTARY, {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    ),
    "qwen2_5_vl": _decoder(
        "qwen2_5_vl", _ROTARY, {**_PATCHES, "window_size": 8, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": _decoder(
        "qwen3_vl", _ROTARY, {**_PATCHES, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    ),
    "mistral3": _decoder("mistral3", _TEXT, {**_TOWER, "image_size": 64, "head_dim": 16}),
    "llava_next": _decoder(
        "llava_next", _TEXT, _TOWER, vision_feature_layer=-1, image_grid_pinpoints=PINPOINTS
    ),
    "blip-2": _decoder(
        "blip-2",
        {**_SIZES, **_TOKENS, "ffn_dim": 32, "word_embed_proj_dim": 32},
        _TOWER,
        qformer_config=_SIZES,
        num_query_tokens=4,
    ),
    "blip": lambda: hf.BlipConfig(text_config={**_SIZES, **_TOKENS, "sep_token_id": 2}, vision_config=_TOWER),
    "pix2struct": lambda: hf.Pix2StructConfig(
        text_config={**_TOKENS, "hidden_size": 32, "num_layers": 1, "num_heads": 2, "d_kv": 16, "d_ff": 32},
        vision_config={**_SIZES, "d_kv": 16, "d_ff": 32, "seq_len": 2048},
    ),
    "trocr": lambda: _pair(hf.ViTConfig(**_TOWER), hf.TrOCRConfig(**_READER)),
    "vit_gpt2": lambda: _pair(
        hf.ViTConfig(**_TOWER), hf.GPT2Config(**_TOKENS, n_embd=32, n_layer=1, n_head=2)
    ),
    "donut": lambda: _pair(
        hf.DonutSwinConfig(image_size=64, embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=4),
        hf.MBartConfig(**_READER),
    ),
}


def built(name):
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(CONFIGS[name]()).eval()
    for weight in model.parameters():  # stock values are too small to show a wrong mask or position
        weight.data += torch.randn_like(weight) * (weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1)
    return model


# As SmolVLM's: it takes each content only in parts.
CHAT = (
    "{% for message in messages %}[{{ message.role }}]{% for part in message.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def _tokenizer(*special, **named):
    """A token for each printable character, so that any output is text. The picture's token is the last."""
    letters = [*map(chr, range(32, 127)), "\n", *map(chr, range(0x400, 0x500))]
    special = [*special, *(token for token in named.values() if token != "<image>"), "<image>"]
    words = ["<pad>", "<s>", "</s>", *letters][: VOCABULARY - len(special)] + special
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(special)
    usual = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **usual)


def processor_for(name):
    square, chat = {"height": 16, "width": 16}, CHAT.replace("MARK", "<image>")
    if name == "llava":
        images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=square)
        options = {
            "patch_size": 4,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        }
        return hf.LlavaProcessor(images, _tokenizer(image_token="<image>"), chat_template=chat, **options)
    if name == "gemma3":
        words = _tokenizer(image_token="<image>", boi_token="<boi>", eoi_token="<eoi>")
        chat = "{{ bos_token }}" + CHAT.replace("MARK", "<boi>")
        return hf.Gemma3Processor(hf.Gemma3ImageProcessorPil(size=square), words, chat, image_seq_length=16)
    if name == "paligemma":
        images = hf.SiglipImageProcessorPil(size=square, image_seq_length=16)
        return hf.PaliGemmaProcessor(images, _tokenizer(image_token="<image>"))
    if name == "idefics3":
        images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        words = _tokenizer("<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles)
        return hf.Idefics3Processor(images, words, image_seq_len=4, chat_template=chat)
    return hf.TrOCRProcessor(hf.ViTImageProcessorPil(size=square), _tokenizer())


def _pictures(name, sizes):
    """Return the inputs and the counts of tokens. `sizes` has rows and columns, where the model has any."""
    counts = [rows * columns for rows, columns in sizes]
    if name.startswith("qwen"):
        grid = torch.tensor([[1, 2 * rows, 2 * columns] for rows, columns in sizes])
        return {"pixel_values": torch.randn(4 * sum(counts), 24), "image_grid_thw": grid}, counts
    if name == "mistral3":
        sides = 8 * torch.tensor(sizes)
        return {"pixel_values": torch.randn(len(sizes), 3, *sides.amax(0)), "image_sizes": sides}, counts
    if name in ("smolvlm", "idefics3"):
        return {"pixel_values": torch.randn(1, sum(counts), 3, 16, 16)}, [4 * count for count in counts]
    if name == "pix2struct":
        mask = (torch.arange(20) < counts[0])[None]
        patches = torch.cat([torch.randint(1, 9, (1, 20, 2)), torch.randn(1, 20, 768)], 2) * mask[..., None]
        return {"flattened_patches": patches, "attention_mask": mask.float()}, []
    if name == "llava_next":
        inputs = {
            "pixel_values": torch.randn(len(sizes), 5, 3, 16, 16),
            "image_sizes": 13 * torch.tensor(sizes),
        }
        return inputs, list(map(len, built(name).model.get_image_features(**inputs).pooler_output))
    if name == "donut":
        return {"pixel_values": torch.randn(1, 3, 64 + 7 * sizes[0][0], 64 + 21 * sizes[0][1])}, []
    return {"pixel_values": torch.randn(len(sizes), 3, 16, 16)}, [4 if name == "blip-2" else 16] * len(sizes)


def inputs_for(name, sizes, before=3, after=4):
    """As a processor would give them, with so many words before each picture, and after the last."""
    if name in ("blip", "pix2struct", "trocr", "vit_gpt2", "donut"):
        return _pictures(name, sizes[:1])[0]
    inputs, counts = _pictures(name, sizes[:1] if name == "blip-2" else sizes)
    parts = [x for count in counts for x in (torch.randint(3, 99, [before]), torch.full([count], PICTURE))]
    ids = torch.cat([*parts, torch.randint(3, 99, [after])])[None]
    marks = (ids == PICTURE).long()
    types = {"gemma3": {"token_type_ids": marks}, "paligemma": {"token_type_ids": 0 * marks}}
    types = {"mm_token_type_ids": marks} if name.startswith("qwen") else types.get(name.partition("_")[0], {})
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **types, **inputs}
