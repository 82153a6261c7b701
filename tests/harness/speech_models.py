"""Tiny speech models with random weights, their feature extractors, and sounds for them."""

import numpy as np
import torch
import transformers as hf

from tests.harness.language_models import VOCABULARY

RATE = 16000
END, START, FIRST_TIME = 200, 201, 209  # Whisper's. The 51 timestamps span its window of a second
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "decoder_start_token_id": 1}
_HALVES = {
    f"{half}_{key}": n
    for half in ("encoder", "decoder")
    for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
_BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_CONVOLUTIONS = {"conv_dim": (8, 8), "conv_stride": (20, 16), "conv_kernel": (40, 16)}
_CONVOLUTIONS |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "initializer_range": 0.4}


def _whisper():
    tokens = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END, "decoder_start_token_id": START}
    sizes = {"d_model": 16, "num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 32}
    config = hf.WhisperConfig(vocab_size=VOCABULARY, init_std=0.5, **sizes, **_HALVES, **tokens)
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        **tokens,
        max_length=32,
        is_multilingual=True,
        lang_to_id={"<|en|>": 202, "<|de|>": 203},
        task_to_id={"transcribe": 204, "translate": 205},
        prev_sot_token_id=206,
        no_timestamps_token_id=FIRST_TIME - 1,
        max_initial_timestamp_index=5,
        suppress_tokens=list(range(START, FIRST_TIME - 1)),
        begin_suppress_tokens=[END],
    )
    return model, hf.WhisperFeatureExtractor(feature_size=16, chunk_length=1)


def _moonshine():
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    halves = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
    config = hf.MoonshineConfig(
        vocab_size=VOCABULARY,
        hidden_size=20,
        intermediate_size=16,
        initializer_range=0.5,
        **halves,
        **_TOKENS,
    )
    config.pad_head_dim_to_multiple_of = 8
    return hf.MoonshineForConditionalGeneration(config), hf.Wav2Vec2FeatureExtractor(do_normalize=False)


def _speech_to_text():
    config = hf.Speech2TextConfig(
        vocab_size=VOCABULARY, d_model=16, conv_channels=16, init_std=0.3, **_HALVES, **_TOKENS
    )
    return hf.Speech2TextForConditionalGeneration(config), hf.Speech2TextFeatureExtractor()


def _speech_t5():
    config = hf.SpeechT5Config(vocab_size=VOCABULARY, hidden_size=16, **_CONVOLUTIONS, **_HALVES, **_TOKENS)
    return hf.SpeechT5ForSpeechToText(config), hf.SpeechT5FeatureExtractor()


def _wav2vec2_and_bert():
    """The decoder is wider, so the encoder's result is projected."""
    decoder = hf.BertConfig(vocab_size=VOCABULARY, initializer_range=0.5, **_BERT | {"hidden_size": 24})
    config = hf.SpeechEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.Wav2Vec2Config(**_BERT, **_CONVOLUTIONS), decoder
    )
    model = hf.SpeechEncoderDecoderModel(config)
    model.generation_config = hf.GenerationConfig(**_TOKENS)
    return model, hf.Wav2Vec2FeatureExtractor()


MODELS = {
    "whisper": _whisper,
    "moonshine": _moonshine,
    "speech_to_text": _speech_to_text,
    "speech_t5": _speech_t5,
    "wav2vec2_and_bert": _wav2vec2_and_bert,
}


def built(name):
    torch.manual_seed(0)
    model, extractor = MODELS[name]()
    return model.eval(), extractor


def sound(length, seed=0):
    """Tones over noise, whose pitch and loudness change every 50 ms."""
    generator, count = np.random.RandomState(seed), length // 800 + 1
    pitch, loudness = (generator.uniform(*ends, count).repeat(800)[:length] for ends in ((0.05, 3), (-5, 0)))
    tones = np.sin(pitch.cumsum()) + 0.05 * generator.randn(length)
    return (0.5 * 10**loudness * tones).astype(np.float32)


def features_of(extractor, samples):
    """As transformers' pipeline makes them."""
    is_long = len(samples) > getattr(extractor, "n_samples", len(samples))
    options = {"truncation": False, "padding": "longest"} if is_long else {}
    return extractor(samples, sampling_rate=RATE, return_tensors="pt", **options)[
        extractor.model_input_names[0]
    ]
