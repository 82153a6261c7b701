"""What the command prints besides its results: progress, warnings and errors."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import click

import lowering.progress

_QUIET = {
    "JAX_PLATFORMS": "cpu",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GLOG_minloglevel": "2",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "TORCH_LOGS": "-all",
}
_CLEAR_LINE = "\r\x1b[K"


def _show_warning(message: Any, category: type, *where: Any, **more: Any) -> None:
    if not issubclass(category, DeprecationWarning | FutureWarning):
        click.echo(f"{_CLEAR_LINE * sys.stderr.isatty()}Warning: {message}", err=True)


@contextlib.contextmanager
def running(traceback: bool) -> Iterator[None]:
    """Keep the libraries quiet, and turn any error into a few lines."""
    bars = {} if sys.stderr.isatty() else {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
    added = {name: value for name, value in {**_QUIET, **bars}.items() if name not in os.environ}
    os.environ.update(added)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        try:
            yield
        except (click.ClickException, BrokenPipeError):
            raise
        except Exception as error:
            if traceback:
                raise
            from shape_inference import ExportError

            summary = str(error).strip().partition("\n")[0]
            unexpected = f"{type(error).__name__}: {summary}\n  run again with --traceback to see where"
            raise click.ClickException(str(error) if isinstance(error, ExportError) else unexpected) from None
        finally:
            for name in added:  # the process goes on if it called the command as a function
                os.environ.pop(name, None)


def progress(doing: str) -> contextlib.AbstractContextManager[None]:
    """Show what is being done from its start, where the library waits to see if it takes long."""
    return lowering.progress.progress(doing, at_once=True)
