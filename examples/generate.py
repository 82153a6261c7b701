"""Greedy decoding with a cache that grows, on XLA and on LiteRT.

Usage: python generate.py [model id or folder]
"""

import sys

import torch
import transformers

import hlo_export

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
prompt = tokenizer("The shape of things to come", return_tensors="pt").input_ids

programs = hlo_export.export_for_generation(model, max_length=64)

wanted = model.generate(prompt, do_sample=False, max_new_tokens=12, eos_token_id=None)[:, prompt.shape[1] :]
print(f"{'PyTorch':8}{tokenizer.decode(wanted[0])!r}")
for label, artifact in [("XLA", programs), ("LiteRT", hlo_export.to_tflite(programs))]:
    tokens = hlo_export.generate(artifact, prompt, max_new_tokens=12, temperature=0, stop=())
    print(f"{label:8}{tokenizer.decode(tokens[0])!r}")
    assert torch.equal(tokens, wanted)
