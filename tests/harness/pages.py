"""Running the examples of a page of the manual.

Each `python` block runs, in one namespace. So does each `sh` block that has an `output` block after it. An
`output` block must show what the block before it prints, warns and raises. There, `...` stands for any text,
and a number with a decimal point for any such number. A block that warns must show it.
"""

import contextlib
import doctest
import io
import itertools
import re
import shlex
import sys
import types
import warnings

from click.testing import CliRunner

from hlo_export import ExportError
from hlo_export.cli import main
from tests.harness import HAS_TORCHSCRIPT

BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
DECIMAL = re.compile(r"-?\d+\.\d+(e[-+]\d+)?")


def run_page(page, folder, monkeypatch):
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    monkeypatch.chdir(folder)
    blocks = [*BLOCK.findall(page.read_text()), ("", "")]
    for number, ((language, code), (following, shown)) in enumerate(itertools.pairwise(blocks)):
        if "torch.jit" in code and not HAS_TORCHSCRIPT:
            continue
        script = folder / f"block{number}" / "example.py"
        if language == "python" and following == "output":
            found = output_of(code, script, module)
            compare(shown, re.sub(re.escape(f"{folder}/") + r"(block\d+/)?", "", found))
        elif language == "python":
            with warnings.catch_warnings():
                warnings.filterwarnings("error", category=UserWarning, module="example")
                execute(code, script, module)
        elif language == "sh" and following == "output":
            results = [CliRunner().invoke(main, shlex.split(line)[1:]) for line in code.splitlines()]
            compare(shown, "".join(result.output for result in results))


def execute(code, script, module):
    script.parent.mkdir()
    script.write_text(code)  # errors quote their line from it
    module.__file__ = str(script)
    exec(compile(code, script, "exec"), vars(module))


def output_of(code, script, module):
    with contextlib.redirect_stdout(io.StringIO()) as output, warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, kind, *rest: print(f"{kind.__name__}: {message}")
        try:
            execute(code, script, module)
        except ExportError as error:
            print(f"{type(error).__name__}: {error}")
    return output.getvalue()


def compare(shown, found):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    texts = [DECIMAL.sub("0.0", text) for text in (shown, found)]
    assert doctest.OutputChecker().check_output(*texts, flags), (
        f"the page shows\n{shown}\nin place of\n{found}"
    )
