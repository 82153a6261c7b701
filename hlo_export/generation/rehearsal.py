"""Trying a chat template in LiteRT-LM itself, before the export."""

import importlib.util
import itertools
import json
import subprocess
import sys
import warnings
from pathlib import Path

import torch

from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.export import export_to_stablehlo
from hlo_export.generation import contract, templates
from hlo_export.tflite import to_tflite

# The runtime aborts on some errors, so it gets a process of its own. It takes the time as UTC, where
# transformers takes the local one. It never shows the chat so far, so a wrapped template renders that.
_SCRIPT = """
import calendar, json, sys, time, litert_lm as lm
engine = lm.Engine(sys.argv[1], backend=lm.Backend.CPU(thread_count=1), cache_dir=":memory")
template, turns = json.load(sys.stdin)
so_far = "{% set messages = messages[:-1]|list %}{% set add_generation_prompt = false %}" + template
def rendered(template, history, question):
    now = {"now": calendar.timegm(time.localtime())}
    with engine.create_conversation(messages=history, chat_template=template, extra_context=now) as chat:
        return chat.render_message_to_string(question)
print(json.dumps([
    [rendered(template, history, question), rendered(so_far, history, question) if len(history) > 1 else None]
    for history, question in turns
]))
"""


def is_possible() -> bool:
    if importlib.util.find_spec("litert_lm"):
        return True
    warnings.warn(
        "the chat template was not tried in LiteRT-LM, which needs: pip install litert-lm", stacklevel=2
    )
    return False


class _StandIn(torch.nn.Module):
    def forward(self, **given: torch.Tensor) -> dict[str, torch.Tensor]:
        total = sum(x.float().sum() for x in given.values())
        cache = {name: x + total for name, x in given.items() if name.startswith("kv_cache")}
        return {**cache, contract.LOGITS: torch.zeros(1, 1, 4) + total}


def stand_in() -> TFLiteModel:
    """The runtime renders nothing without a model. This is about the smallest that it loads."""
    programs = {}
    for name, count in ((f"{contract.PREFILL}_2", 2), (contract.DECODE, 1)):
        example = {
            contract.TOKENS: torch.zeros(1, count, dtype=torch.int32),
            contract.POSITIONS: torch.zeros(count, dtype=torch.int32),
            contract.MASK: torch.zeros(1, 1, count, 8),
            "kv_cache_k_0": torch.zeros(1, 1, 8, 2),
            "kv_cache_v_0": torch.zeros(1, 1, 2, 8),
        }
        programs[name] = export_to_stablehlo(_StandIn().eval(), (), example)
    return to_tflite(programs)


def require_same_prompts(template: templates.Template, file: Path) -> None:
    """`file` is any that the runtime loads."""
    turns = [(turn.history, turn.question) for turn in template.turns]
    done = subprocess.run(
        [sys.executable, "-P", "-c", _SCRIPT, file],
        input=json.dumps([template.text, turns]),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        reason = next((line for line in lines if "template" in line), lines[-1])
        raise templates.refusal(f"LiteRT-LM fails with: {reason.rpartition('Failed to apply template: ')[2]}")
    for turn, (whole, so_far) in zip(template.turns, json.loads(done.stdout.splitlines()[-1]), strict=True):
        if whole != turn.prompt:
            at = next(n for n in itertools.count() if whole[n : n + 1] != turn.prompt[n : n + 1])
            raise templates.refusal(
                f"LiteRT-LM writes {whole[at:][:40]!r} where transformers has {turn.prompt[at:][:40]!r}"
            )
        if so_far is not None and not whole.startswith(so_far + template.opening):
            raise templates.refusal("a new question changes the text of the turns before it")
