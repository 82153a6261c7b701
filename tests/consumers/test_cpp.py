"""The C++ example, on the library in LiteRT's wheel."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import ai_edge_litert
import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_it_resizes_calls_and_feeds_the_state_back(tmp_path, monkeypatch):
    file, program, library = tmp_path / "average.tflite", tmp_path / "stream", ai_edge_litert.__path__[0]
    monkeypatch.setattr(sys, "argv", ["export.py", str(file)])
    model = runpy.run_path(str(EXAMPLE / "export.py"))["MovingAverage"]()
    flags = ["-std=c++17", "-Wall", "-Werror", f"-L{library}", "-lLiteRt", f"-Wl,-rpath,{library}"]
    subprocess.run(["c++", EXAMPLE / "stream.cc", "-o", program, *flags], check=True)

    chunks = [torch.randn(length) for length in (5, 1, 4096, 2, 2, 300, 4097)]
    text = "".join(" ".join(map(str, chunk.tolist())) + "\n" for chunk in chunks)
    done = subprocess.run([program, file], input=text, capture_output=True, text=True)
    found = [torch.tensor(list(map(float, line.split()))) for line in done.stdout.splitlines()]
    torch.testing.assert_close(
        found, [model(chunk)["average"] for chunk in chunks[:-1]], atol=1e-5, rtol=1e-5
    )
    assert done.returncode == 1 and "failed: LiteRtRunCompiledModel" in done.stderr  # the last is too long
