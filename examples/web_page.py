"""Builds a page that classifies a picture that is dropped on it. It needs torchvision.

Usage: python web_page.py [CHECKPOINT] [FOLDER]
"""

import shutil
import sys
from importlib.resources import files
from pathlib import Path

from hlo_export import export_for_task, to_tflite

checkpoint = sys.argv[1] if sys.argv[1:] else "microsoft/resnet-50"
folder = Path(sys.argv[2] if sys.argv[2:] else "web_page")
folder.mkdir(exist_ok=True)

# The file takes uint8 pixels, does the checkpoint's own resizing, and carries the labels.
program = export_for_task(checkpoint, "image-classification", height=(32, 1024), width=(32, 1024))
to_tflite(program, target="web", quantize="float16").save(folder / "classifier.tflite")
shutil.copy(Path(__file__).parent / "web" / "index.html", folder)
(folder / "sized.js").write_bytes((files("hlo_export") / "sized.js").read_bytes())

print(f"In {folder}, run these and open http://localhost:8000")
print("  npm install --prefix . @litertjs/core@2.5.3")
print("  python -m http.server --bind localhost")
