"""Stock LiteRT.js in headless Chromium, with sized.js and the example page."""

import functools
import http.server
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image
from torch import nn
from torch.export import Dim

from hlo_export import TFLiteModel, export_for_task, export_methods, export_to_stablehlo, predict, to_tflite
from tests.harness import BATCH, SEQ, Case, boolean, f32, i64
from tests.harness.gpu import assert_matches_narrowed
from tests.harness.tables import HEIGHT, WIDTH

HERE = Path(__file__).parent
ACCELERATORS = ("wasm", "webgpu")

pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") and (HERE / "node_modules").exists()),
    reason="needs chromium, and `npm install` in tests/web",
)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attend = nn.Embedding(200, 8), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, ids, hidden):
        x = self.embed(ids)
        return self.attend(x, x, x, key_padding_mask=hidden & (hidden.cumsum(1) < 3))[0], ids > 99


CASES = {
    "resized": lambda: Case(
        nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.MaxPool2d(2)), f32(BATCH, 3, HEIGHT, WIDTH)
    ),
    "padded": lambda: Case(Encoder(), i64(BATCH, SEQ, high=200), boolean(BATCH, SEQ)),
    "counted": lambda: Case(lambda x: x[x > 0], f32(9)),
    "five axes": lambda: Case(lambda x: x.flip(1).cumsum(0), f32(BATCH, 2, 3, 2, SEQ)),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)]
    program = export_for_task(
        nn.Sequential(*layers).eval(),
        "image-classification",
        processor=lambda image: nn.functional.interpolate(image[None] / 32, (16, 16), mode="bilinear")[0],
        labels=["ant", "<b>bee</b>", "cat"],
        height=(32, 1024),
        width=(32, 1024),
    )
    to_tflite(program, target="web").save(folder / "classifier.tflite")
    for file in ("examples/web/index.html", "hlo_export/sized.js"):
        shutil.copy(HERE.parents[1] / file, folder)
    (folder / "node_modules").symlink_to(HERE / "node_modules")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def run(jobs):
            (folder / "jobs.json").write_text(json.dumps(jobs))
            command = [
                "node",
                HERE / "drive.mjs",
                f"http://127.0.0.1:{server.server_port}/",
                folder / "jobs.json",
            ]
            environment = {**os.environ, "CHROMIUM": shutil.which("chromium")}
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return list(map(json.loads, done.stdout.splitlines()))

        yield folder, run
        server.shutdown()


def call(*inputs, signature=None, array_type=None):
    arrays = [{"shape": x.shape, "data": x.flatten().tolist(), "type": array_type} for x in inputs]
    return {"inputs": arrays, "signature": signature}


def job(file, calls, **options):
    return {"file": file, "calls": calls, "options": {"accelerator": "wasm", **options}}


def tensors(result):
    assert isinstance(result, list), result
    return [torch.tensor(x["data"]).reshape(x["shape"]) for x in result]


@pytest.mark.slow
def test_the_page_classifies_a_dropped_picture(site):
    folder, run = site
    edge, sizes = TFLiteModel.load(folder / "classifier.tflite"), {"wasm": (70, 45), "webgpu": (40, 200)}
    for name, (width, height) in sizes.items():
        coarse = torch.randint(256, (3, 3, 3), dtype=torch.uint8)
        Image.fromarray(coarse.numpy()).resize((width, height)).save(folder / f"{name}.png")
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    Image.new("L", (2048, 1000)).save(folder / "phone.jpg", exif=turned)
    jobs = [{"picture": f"{name}.png", "accelerator": name} for name in sizes]
    jobs += [{"picture": name, "accelerator": "wasm"} for name in ("phone.jpg", "sized.js")]
    *results, large, refused = run(jobs)
    for (name, (width, height)), result in zip(sizes.items(), results, strict=True):
        assert result["status"] == f"Done: {width} \N{MULTIPLICATION SIGN} {height} on {name}"
        wanted = {each["label"]: each["score"] for each in predict(edge, folder / f"{name}.png")}
        assert dict(result["ranked"]) == pytest.approx(wanted, abs=2e-3)
    assert large["status"].split()[1:4:2] == ["500", "1024"]
    assert refused == {"status": "Failed: sized.js is not a picture that this browser can read", "ranked": []}


def test_files_match_eager_at_each_size(site):
    (folder, run), jobs, wanted = site, [], []
    for name, make in CASES.items():
        case = make()
        to_tflite(case.export(), target="web").save(folder / name)
        calls = list(map(case.inputs_at, ["min", "untraced", "max"] if case.dims else ["example"]))
        jobs += [job(name, [call(*inputs) for inputs in calls], accelerator=each) for each in ACCELERATORS]
        wanted += [[case.module(*inputs) for inputs in calls]] * len(ACCELERATORS)
    for asked, done, expected in zip(jobs, run(jobs), wanted, strict=True):
        assert set(done.get("places", ())) == {asked["options"]["accelerator"]}, (asked["file"], done)
        for result, outputs in zip(done["results"], expected, strict=True):
            assert_matches_narrowed(tensors(result), outputs)


def test_each_size_or_bucket_is_compiled_once(site):
    folder, run = site
    to_tflite(Case(torch.tanh, f32(SEQ)).export(), target="web").save(folder / "sizes")
    program = Case(lambda x: x + torch.arange(len(x)), f32(Dim("n", min=1, max=16))).export()
    to_tflite(program, target="web", buckets={"n": [8]}).save(folder / "buckets")
    calls = [call(torch.ones(length)) for length in (5, 6, 5, 9, 5, 6)]
    done = run([job("sizes", calls), job("sizes", calls, keep=2), job("buckets", calls)])
    assert [(x["compilations"], x["kept"], x["leaked"]) for x in done] == [(3, 3, 0), (4, 2, 0), (2, 2, 0)]
    assert [tensors(x)[0].tolist() for x in done[2]["results"][:2]] == [[1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6]]


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([0.5, 1.0]))
        self.register_buffer("calls", torch.tensor(7))

    def add(self, x):
        self.calls += 1
        return self.total.add_(x.sum(0)).clone()

    def read(self):
        return self.total * self.calls


def test_signatures_share_the_state_that_the_loader_keeps(site):
    (folder, run), x = site, torch.ones(3, 2)
    methods = export_methods(Total().eval(), {"add": (x,), "read": ()}, dynamic_shapes={"add": ({0: BATCH},)})
    to_tflite(methods, target="web").save(folder / "state")
    read = call(signature="read")
    (done,) = run([job("state", [call(x), call(x[:1]), call(x.T), read, None, read])])
    first, second, refused, later, _, again = done["results"]
    found = [tensors(each)[0].tolist() for each in (first, second, later, again)]
    assert found == [[3.5, 4], [4.5, 5], [40.5, 45], [3.5, 7]]
    assert "must be [2,2]" in refused


def test_floats_are_rounded_to_the_levels_of_integer_ports(site):
    folder, run = site
    scales = {"x": ("uint8", 0.25, 10), "output": ("uint8", 0.125, 100)}
    program = export_to_stablehlo(nn.Softsign().eval(), (torch.ones(6),))
    edge = to_tflite(program, target="web", input_names=["x"], integer_io=scales)
    edge.save(folder / "levels")
    x, levels = torch.tensor([0.125, 0.375, -0.625, 1.3, -9, 99]), torch.arange(6, dtype=torch.uint8)
    calls = [call(x), call(x, array_type="Float32Array"), call(levels, array_type="Uint8Array")]
    (done,) = run([job("levels", calls)])
    assert [tensors(each)[0].tolist() for each in done["results"]] == [
        edge(y).tolist() for y in (x, x, levels)
    ]


def test_what_the_file_does_not_serve_is_refused(site):
    folder, run = site
    program = Case(
        lambda x, y: x.unflatten(1, (-1, 2)).sum(2) + y[:, None], f32(BATCH, 2 * SEQ), i64(BATCH)
    ).export()
    to_tflite(program, target="web").save(folder / "web")
    to_tflite(program).save(folder / "cpu")
    calls = {
        "must be [batch, 2*seq]": call(torch.ones(2, 9), torch.ones(2)),
        "is [3], but must be [2]": call(torch.ones(2, 8), torch.ones(3)),
        "0.5, which int32 cannot hold": call(torch.ones(2, 8), torch.ones(2) / 2),
        "must be given as { data, shape }": call(torch.ones(2, 8)),
        "there is no signature other": call(signature="other"),
    }
    files = {'target="web"': "cpu", "not a .tflite file": "index.html", "status 404": "absent"}
    done, *failures = run([job("web", list(calls.values())), *(job(file, []) for file in files.values())])
    errors = [*done["results"], *(each["error"] for each in failures)]
    for message, error in zip([*calls, *files], errors, strict=True):
        assert message in error


@pytest.mark.skipif(
    not (HERE / "node_modules" / "typescript").exists(), reason="needs `npm install` in tests/web"
)
def test_the_types_fit_those_of_litert_js():
    flags = "--noEmit --strict --skipLibCheck --target es2022 --module preserve --moduleResolution bundler"
    command = ["node", "node_modules/typescript/bin/tsc", *flags.split(), "usage.mts"]
    done = subprocess.run(command, cwd=HERE, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
