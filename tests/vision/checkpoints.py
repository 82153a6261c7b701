"""Tiny checkpoints of transformers' vision models, with random weights and their own image processors."""

import numpy as np
import torch
import transformers as hf
from PIL import Image

_LABELS = {"id2label": {place: f"class {place}" for place in range(6)}}
_LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VIT = {**_LAYERS, "image_size": 32, "patch_size": 8, "initializer_range": 0.3}
_RESNET = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
_DETR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 8, "init_std": 0.3}
_DETR |= {
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
_SQUARE, _CROP = {"size": {"height": 64, "width": 64}}, {"crop_size": {"height": 32, "width": 32}}
_FITTED = {"size": {"shortest_edge": 64, "longest_edge": 112}}


def _backbone(*stages):
    return {"backbone_config": hf.ResNetConfig(**_RESNET, out_indices=list(stages))}


# The model's class and settings, and then its processor's.
CHECKPOINTS = {
    "vit": ("ViTForImageClassification", _VIT, "ViT", {"size": {"height": 32, "width": 32}}),
    "resnet": ("ResNetForImageClassification", _RESNET, "ConvNext", {"size": {"shortest_edge": 32}}),
    "dinov2": ("Dinov2ForImageClassification", _VIT, "Bit", {"size": {"shortest_edge": 36}, **_CROP}),
    "mobilenet": (
        "MobileNetV2ForImageClassification",
        {"depth_multiplier": 0.1, "initializer_range": 0.3},
        "MobileNetV2",
        {"size": {"shortest_edge": 36}, **_CROP},
    ),
    "detr": ("DetrForObjectDetection", {**_DETR, **_backbone(4)}, "Detr", _FITTED),
    "conditional-detr": (
        "ConditionalDetrForObjectDetection",
        {**_DETR, **_backbone(4)},
        "ConditionalDetr",
        _FITTED,
    ),
    "yolos": (
        "YolosForObjectDetection",
        {**_VIT, "image_size": [64, 96], "num_detection_tokens": 8},
        "Yolos",
        _FITTED,
    ),
    "rt-detr": (
        "RTDetrForObjectDetection",
        {
            **_DETR,
            "backbone_config": hf.RTDetrResNetConfig(**_RESNET, layer_type="basic", out_indices=[2, 3, 4]),
            "encoder_in_channels": [8] * 3,
            "encoder_hidden_dim": 32,
            "decoder_in_channels": [32] * 3,
            "initializer_range": 0.3,
        },
        "RTDetr",
        _SQUARE,
    ),
    "segformer": (
        "SegformerForSemanticSegmentation",
        {
            "hidden_sizes": [8] * 4,
            "depths": [1] * 4,
            "num_attention_heads": [1] * 4,
            "decoder_hidden_size": 8,
            "initializer_range": 0.3,
        },
        "Segformer",
        _SQUARE,
    ),
    "detr-panoptic": (
        "DetrForSegmentation",
        {**_DETR, "d_model": 128, "encoder_attention_heads": 8, **_backbone(1, 2, 3, 4)},
        "Detr",
        _FITTED,
    ),
}


def saved(name, folder):
    kind, config, processor, settings = CHECKPOINTS[name]
    torch.manual_seed(0)
    model_class = getattr(hf, kind)
    model_class(model_class.config_class(**config, **_LABELS)).save_pretrained(folder)
    getattr(hf, f"{processor}ImageProcessor")(**settings).save_pretrained(folder)
    return str(folder)


def picture(height, width):
    coarse = np.random.default_rng(height).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))
