"""Private memory, and the time from `TFLiteModel.load` to the first result, on Linux.

    python -m benchmarks.loading FILE.tflite... [--beside CHECKOUT] [--rounds N]

A file is for generation, or takes token ids and a mask. Each load has a fresh process, and is timed in CPU
seconds, those of its children included. `--beside` also loads with the code of another checkout.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

LOAD = """
import json, re, resource, sys
import ai_edge_litert.compiled_model, ai_edge_litert.interpreter, numpy as np, torch
from hlo_export import TFLiteModel, generate

def now():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    private = re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]
    return 1000 * sum(each.ru_utime + each.ru_stime for each in usages), int(private) / 1024

seen = [now()]
model = TFLiteModel.load(sys.argv[1])
if "decode" in model.signatures:
    generate(model, np.arange(32)[None], max_new_tokens=16, stop=(), stream=lambda _: seen.append(now()))
else:
    model.run(*[np.ones((1, 128), np.int64)] * len(model.signature.inputs))
    seen.append(now())
times, memory = zip(*seen)
print(json.dumps([times[1] - times[0], max(memory) - memory[0]]))
"""


def load(file: Path, checkout: Path, cache: str) -> list[float]:
    environment = {**os.environ, "PYTHONPATH": str(checkout), "HLO_EXPORT_CACHE": cache}
    command = [sys.executable, "-P", "-c", LOAD, str(file)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else sys.exit(done.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options, ours = parser.parse_args(), Path(__file__).parents[1]
    print(
        "| File | Load | ms to the first result | Over the first row's | Private MB |\n|---|---|---|---|---|"
    )
    for file in options.files:
        found: dict[str, list[list[float]]] = {}
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as cache:
                for way, checkout, folder in [
                    ("by the other checkout", options.beside, cache),
                    ("first", ours, cache),
                    ("second", ours, cache),
                    ("with the cache off", ours, "off"),
                ]:
                    if checkout:
                        found.setdefault(way, []).append(load(file, checkout, folder))
        reference = next(iter(found.values()))
        for way, rounds in found.items():
            time, memory = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(a[0] / b[0] for a, b in zip(rounds, reference, strict=True))
            print(f"| {file.name} | {way} | {time:.0f} | {ratio:.2f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
