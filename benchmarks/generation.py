"""SmolLM2 in dynamic_int8, beside litert-torch's file, on one thread and in CPU time. Prints Markdown tables.

python -m benchmarks.generation --peer PYTHON_OF_THE_LITERT_TORCH_ENVIRONMENT --peer-packages FOLDER
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import litert_lm
import litert_lm_builder as packing
import torch
import transformers
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata
from torch.export import Dim

import hlo_export

_CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LENGTHS, _CAPACITY, _NEW = (32, 256, 1024), 1280, 24
_ANSWER = 100  # tokens at most
_NOTICE = (
    "The ferry leaves the north pier at half past seven, and calls at two ilands before noon. Bicycles "
    "travel free, but cars must be booked a day ahead. In winter the last crossing is at four, and the cafe "
    "on the upper deck stays closed. Tickets are sold on board, and children under six need none."
)
_FUNCTION = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)"""
_REQUESTS = {
    "Correct a text": f"Correct the spelling of this text:\n{_NOTICE}",
    "Summarise it": f"Summarise this text:\n{_NOTICE}",
    "Comment a function": f"Add a docstring to this function:\n{_FUNCTION}",
    "Chat: a fact": "Explain why the sky is blue.",
    "Chat: advice": "What should I think about before I adopt a dog?",
}

Times = tuple[float, float]  # of the prompt, and of each new token


def _cost(command: Sequence[Any], **environment: str) -> tuple[float, float]:
    """Its CPU seconds and peak megabytes."""
    process = subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def _text(length: int) -> str:
    return " one two three four" * (length // 4)


def _repacked(graph: Path, tokenizer: Any) -> Path:
    """The peer's own .litertlm has a template that the runtime fails on."""
    folder, builder = graph.parent, packing.LitertLmFileBuilder()
    metadata = LlmMetadata(max_num_tokens=_CAPACITY, llm_model_type={"generic_model": {}})
    metadata.stop_tokens.add(token_ids={"ids": [tokenizer.eos_token_id]})
    (folder / "llm.pb").write_bytes(metadata.SerializeToString())
    tokenizer.backend_tokenizer.save(str(folder / "words.json"))
    builder.add_system_metadata(packing.Metadata(key="Authors", value="", dtype=packing.DType.STRING))
    builder.add_llm_metadata(str(folder / "llm.pb")).add_hf_tokenizer(str(folder / "words.json"))
    with (folder / "repacked.litertlm").open("wb") as file:
        builder.add_tflite_model(str(graph), packing.TfLiteModelType.PREFILL_DECODE).build(file)
    return folder / "repacked.litertlm"


def _in_litert_lm(path: Path) -> Callable[[int], Times]:
    """Each length has its own engine, since one keeps the largest cache that it has needed."""
    backend, greedy = (
        litert_lm.Backend.CPU(thread_count=1),
        litert_lm.SamplerConfig(top_k=1, top_p=1.0, temperature=1.0),
    )
    engines = {
        length: litert_lm.Engine(str(path), backend=backend, cache_dir=":memory", enable_benchmark=True)
        for length in _LENGTHS
    }

    def times(length: int) -> Times:
        with engines[length].create_session(
            apply_prompt_template=False, sampler_config=greedy, max_output_tokens=_NEW
        ) as session:
            start = time.process_time()
            session.run_prefill([_text(length)])
            middle = time.process_time()
            session.run_decode()
            return middle - start, (
                time.process_time() - middle
            ) / session.get_benchmark_info().last_decode_token_count

    return times


def _without_drafts(model: hlo_export.TFLiteModel) -> dict[str, hlo_export.TFLiteModel]:
    return {name: model[name] for name in model.signatures if name != "lookahead"}


def _answer(model: Any, prompt: Sequence[int]) -> tuple[float, list[int]]:
    """Return the time for each token after the first, and the tokens."""
    clock: list[float] = []
    tokens = hlo_export.generate(
        model,
        prompt,
        max_new_tokens=_ANSWER,
        temperature=0,
        stream=lambda _: clock.append(time.process_time()),
    )
    return (clock[-1] - clock[0]) / (len(clock) - 1), tokens[0].tolist()


def _print_drafts(path: Path, tokenizer: Any, rounds: int) -> None:
    model = hlo_export.TFLiteModel.load(path)
    print("\n| Request | Tokens | Time for a token, with drafts / without |\n|---|---|---|")
    for name, request in _REQUESTS.items():
        chat = [{"role": "user", "content": request}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)[
            "input_ids"
        ]
        ratios = []
        for turn in range(rounds):
            order = (-1) ** turn
            answers = [_answer(each, prompt) for each in (model, _without_drafts(model))[::order]]
            (drafted, tokens), (plain, wanted) = answers[::order]
            if tokens != wanted:
                sys.exit(f"drafts changed the answer to: {request}")
            ratios.append(drafted / plain)
        print(f"| {name} | {len(tokens)} | {statistics.median(ratios):.2f} |", flush=True)


def _in_generate(path: Path, tokenizer: Any) -> Callable[[int], Times]:
    model = _without_drafts(hlo_export.TFLiteModel.load(path))  # this prompt repeats itself

    def times(length: int) -> Times:
        clock, prompt = [time.process_time()], tokenizer(_text(length)).input_ids
        hlo_export.generate(
            model, prompt, max_new_tokens=_NEW, stop=(), stream=lambda _: clock.append(time.process_time())
        )
        return clock[1] - clock[0], (clock[-1] - clock[1]) / (_NEW - 1)

    return times


class _Growing(torch.nn.Module):
    """A step as users write it by hand."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, past: Any) -> Any:
        cache = transformers.DynamicCache(past)
        logits = self.model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]


def _by_hand() -> dict[str, Callable[[int], Times]]:
    """In float. Each call has another length, as in real use."""
    model = transformers.AutoModelForCausalLM.from_pretrained(_CHECKPOINT, dtype=torch.float32)
    step, config, tokens = _Growing(model).eval(), model.config, torch.ones(1, 3, dtype=torch.int64)

    def past(length: int) -> Any:
        shape = config.num_hidden_layers, 2, 1, config.num_key_value_heads, length, config.head_dim
        return [(keys.clone(), values.clone()) for keys, values in torch.randn(shape)]

    shapes = (
        {1: Dim("new", min=1, max=2048)},
        [({2: Dim("past", min=0, max=4096)},) * 2] * config.num_hidden_layers,
    )
    edge = hlo_export.to_tflite(
        hlo_export.export_to_stablehlo(step, (tokens, past(5)), dynamic_shapes=shapes)
    )

    def timed(run: Any) -> Callable[[int], Times]:
        @torch.no_grad()
        def times(length: int) -> Times:
            cache, start = run(tokens[:, :1], past(length - 1))[1], time.process_time()
            for _ in range(4):
                cache = run(tokens[:, :1], cache)[1]
            return 0, (time.process_time() - start) / 4

        return times

    return {"by hand": timed(edge), "eager": timed(step)}


def _print_ratios(
    runners: Mapping[str, Callable[[int], Times]], rows: Sequence[tuple[str, str, int]], rounds: int
) -> None:
    found: dict[tuple[str, int], list[Times]] = {key: [] for key in itertools.product(runners, _LENGTHS)}
    for run, length in itertools.product(runners.values(), _LENGTHS):
        run(length)
    for turn, length in itertools.product(range(rounds), _LENGTHS):
        for name in list(runners)[:: (-1) ** turn]:
            found[name, length].append(runners[name](length))
    for ours, theirs, part in rows:
        cells = []
        for length in _LENGTHS:
            pairs = [
                (a[part], b[part]) for a, b in zip(found[ours, length], found[theirs, length], strict=True)
            ]
            ratio, own = statistics.median(a / b for a, b in pairs), statistics.median(a for a, _ in pairs)
            cells.append(f"{ratio:.2f} ({own * 1e3:.0f} ms)")
        print(f"| {('Prefill', 'Decode')[part]}: {ours} / {theirs} | {' | '.join(cells)} |", flush=True)


def main(options: argparse.Namespace, folder: Path) -> None:
    torch.set_num_threads(1)
    export = [sys.executable, "-m", "hlo_export", "export", _CHECKPOINT, "--task=generation"]
    export += ["--quantize=dynamic_int8", f"--max-length={_CAPACITY}", "-o"]
    if options.peer:
        script = Path(__file__).with_name("litert_torch_export.py")
        theirs = _cost([options.peer, script, _CHECKPOINT, folder / "peer"], PYTHONPATH=options.peer_packages)
        ours = _cost([*export, folder / "ours.litertlm"])
        _cost([*export, folder / "left.litertlm", "--no-repack-cache"])
        _cost([*export, folder / "ours.tflite"])
        print(
            f"Export: {ours[0]:.0f} s, {ours[1]:.0f} MB; the peer's: {theirs[0]:.0f} s, {theirs[1]:.0f} MB\n"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(_CHECKPOINT)
    runners = {
        "ours": _in_litert_lm(folder / "ours.litertlm"),
        "not repacked": _in_litert_lm(folder / "left.litertlm"),
        "litert-torch": _in_litert_lm(_repacked(folder / "peer/model_quantized.tflite", tokenizer)),
        "generate": _in_generate(folder / "ours.tflite", tokenizer),
    }
    print(f"| Prompt tokens | {' | '.join(map(str, _LENGTHS))} |\n|---|---|---|---|")
    rows = [
        ("ours", "litert-torch", 1),
        ("not repacked", "litert-torch", 1),
        ("ours", "litert-torch", 0),
        ("generate", "ours", 1),
        ("generate", "ours", 0),
    ]
    _print_ratios(runners, rows, options.rounds)
    _print_ratios(_by_hand(), [("by hand", "eager", 1)], options.rounds)
    _print_drafts(folder / "ours.tflite", tokenizer, options.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="the python of an environment with litert-torch")
    parser.add_argument(
        "--peer-packages", default="", help="a folder with the packages that its export_hf needs"
    )
    parser.add_argument("--keep", type=Path, help="a folder for the files; without --peer, time those in it")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    if not (given.peer or given.keep):
        parser.error("give --peer, or --keep with the folder of an earlier run")
    with tempfile.TemporaryDirectory() as temporary:
        main(given, (given.keep or Path(temporary)).absolute())
