"""Tiny `transformers` models with random weights, one for each kind of cache."""

import tokenizers
import torch
import transformers as hf

VOCABULARY = 260
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_WIDE = {
    **_COMMON,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
}
_DECODER = {**_WIDE, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
_BOTH = {
    **_COMMON,
    "d_model": 24,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "init_std": 0.3,
    "decoder_start_token_id": 1,
}
_BOTH |= {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("attention_heads", 2), ("ffn_dim", 32))
}
_MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}

CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**_DECODER),
    "gemma2": lambda: hf.Gemma2Config(**_DECODER, head_dim=8, sliding_window=8),
    "mixtral": lambda: hf.MixtralConfig(**_DECODER, num_local_experts=4, num_experts_per_tok=2),
    "bloom": lambda: hf.BloomConfig(**_WIDE, n_head=4),
    "lfm2": lambda: hf.Lfm2Config(**_DECODER, layer_types=["conv", "full_attention"], block_multiple_of=8),
    "mamba": lambda: hf.MambaConfig(**_WIDE, state_size=4),
    "falcon_h1": lambda: hf.FalconH1Config(**_DECODER, **_MAMBA),
    "t5": lambda: hf.T5Config(
        **_COMMON, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4, initializer_factor=3.0
    ),
    "bart": lambda: hf.BartConfig(**_BOTH, forced_eos_token_id=None),
    "whisper": lambda: hf.WhisperConfig(**_BOTH, max_source_positions=50),
}
CHAT = (
    "{{ bos_token }}{% for message in messages %}{{ '[' + message['role'] + ']' + message['content'] }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def built(name):
    torch.manual_seed(0)
    config = CONFIGS[name]()
    kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    return (hf.AutoModelForSpeechSeq2Seq if name == "whisper" else kind).from_config(config).eval()


def tokens(count):
    return torch.randint(3, VOCABULARY, (1, count))


def source_for(model, count):
    if not model.config.is_encoder_decoder:
        return None
    return tokens(count) if model.main_input_name == "input_ids" else torch.randn(1, 80, 100)


@torch.no_grad()
def logits_of(model, ids, source=None):
    """Without a cache."""
    given = (
        {"input_ids": ids} if source is None else {model.main_input_name: source, "decoder_input_ids": ids}
    )
    return model(**given, use_cache=False).logits[0]


def assert_greedy(model, prompt, new, source=None):
    """A near tie may go either way."""
    logits = logits_of(model, torch.cat([prompt, new], 1), source)[prompt.shape[1] - 1 : -1]
    assert (logits.amax(1) - logits.gather(1, new.T)[:, 0]).max() <= 1e-4 * logits.abs().max()


def tokenizer():
    """A token for each printable character, so that any output is text."""
    letters = [*map(chr, range(32, 127)), *map(chr, range(0x400, 0x500))]
    words = ["<pad>", "<s>", "</s>", *letters][:VOCABULARY]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT, **special)
