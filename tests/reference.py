"""Writing the manual's reference from the docstrings and the flags' help: `make reference`."""

import inspect
import re
from pathlib import Path

import click
import griffe

import hlo_export
from hlo_export.cli import main

DOCS = Path(__file__).parents[1] / "docs"
GROUPS = {
    "Exporting": "export_to_stablehlo export_methods export_for_task export_for_generation check_support",
    "Converting": "to_tflite to_saved_model",
    "Loading, running and checking": "load predict generate ask transcribe unpack verify",
    "Results": "Program Methods TFLiteModel",
    "Compilers": "StableHLOCompositeBuilder fallbacks",
}
_SHARED = "__call__ run signature state current_state load_state reset_state fresh"
MEMBERS = {
    "Program": f"{_SHARED} save text bytecode to_jax refine with_outputs with_buckets compilations",
    "Methods": "save state load_state reset_state fresh with_outputs",
    "TFLiteModel": "load save report __getitem__ signatures input_names output_names files reset_state",
    "StableHLOCompositeBuilder": "mark_inputs mark_outputs",
}
# A docstring names a page of the manual by its path.
_PAGE = re.compile(r"docs/([\w-]+\.md)(#[\w-]+)?")


def prose(text):
    def link(match):
        title = (DOCS / match[1]).read_text().partition("\n")[0].removeprefix("# ")
        return f"[{title}]({match[1]}{match[2] or ''})"

    return _PAGE.sub(link, text)


def one_line(text):
    return prose(" ".join(text.split()))


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name not in ("self", "cls")]


def sections(function):
    return griffe.parse_google(griffe.Docstring(inspect.getdoc(function)), warnings=False)


def described(function):
    """Return the names of the parameters that the docstring describes."""
    listed = [
        each for section in sections(function) if section.kind == "parameters" for each in section.value
    ]
    return [name for each in listed for name in each.name.split(", ")]


def bullet(parameter):
    names = ", ".join(f"`{name}`" for name in parameter.name.split(", "))
    return f"- {names}: {one_line(parameter.description)}"


def description(function):
    for section in sections(function):
        if section.kind == "text":
            yield prose(section.value)
        elif section.kind == "parameters":
            yield "\n".join(map(bullet, section.value))
        elif section.kind == "returns":
            yield f"**Returns:** {one_line(' '.join(each.description for each in section.value))}"
        else:
            for each in section.value:
                yield f"**{section.kind.value.title()}** `{each.annotation}`: {one_line(each.description)}"


def call(name, function):
    signature = inspect.Signature(parameters(function))
    text = f"{name}{signature}".replace("'", '"')
    return f"```py\n{click.wrap_text(text, 80, subsequent_indent='    ')}\n```"


def entry(name):
    value = getattr(hlo_export, name)
    yield f"### {name}"
    if inspect.isfunction(value) or described(value):
        yield call(name, value)
    yield from description(value)
    for member in MEMBERS.get(name, "").split():
        found = getattr(value, member)
        names = str(inspect.Signature(parameters(found))) if callable(found) else ""
        yield f"#### `{name}.{member}{names}`".replace("'", '"')
        yield from description(found)


def errors():
    values = [getattr(hlo_export, name) for name in hlo_export.__all__]
    return [value for value in values if isinstance(value, type) and issubclass(value, Exception)]


def api():
    yield "# Python API"
    yield "Each name is in `hlo_export`. `make reference` writes this page from the docstrings."
    for title, names in GROUPS.items():
        yield f"## {title}"
        for name in names.split():
            yield from entry(name)
    yield "## Errors and warnings"
    yield "[Troubleshooting](troubleshooting.md) has examples, and the ways forward."
    yield "\n".join(f"- `{error.__name__}`: {one_line(error.__doc__)}" for error in errors())


def commands():
    yield "# Commands"
    yield "`make reference` writes this page from `--help`. [The command line](command-line.md) is the guide."
    root = click.Context(main, info_name="hlo-export", terminal_width=110, **main.context_settings)
    for name, command in main.commands.items():
        yield f"## {name}"
        yield f"```text\n{command.get_help(click.Context(command, root, name))}\n```"


def pages():
    return {DOCS / f"{page.__name__}.md": "\n\n".join(page()) + "\n" for page in (api, commands)}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
