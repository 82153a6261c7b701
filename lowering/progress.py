"""One line on standard error that says what long work is being done, on a terminal or in a notebook."""

import contextlib
import shutil
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar

_DELAY = 2.0  # seconds of work before anything is shown
_INTERVAL = 0.5

# What is being done, from the outermost task inwards. None while no line is kept.
_tasks: ContextVar[list[str] | None] = ContextVar("tasks", default=None)


@contextlib.contextmanager
def progress(task: str, *, at_once: bool = False) -> Iterator[None]:
    """Show `task` and the time so far. A task within another one joins its line.

    Quick work shows nothing unless `at_once` is set, and the line is erased at the end.
    """
    tasks = _tasks.get()
    if tasks is not None:
        tasks.append(task)
        try:
            yield
        finally:
            tasks.pop()
    elif _is_watched():
        with _line([task], delay=0 if at_once else _DELAY):
            yield
    else:
        yield


def _is_watched() -> bool:
    """Return whether standard error is a notebook's cell or a terminal."""
    if type(sys.stderr).__module__.startswith("ipykernel"):
        return True
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is missing, replaced or closed
        return False


@contextlib.contextmanager
def _line(tasks: list[str], delay: float) -> Iterator[None]:
    """A thread redraws the line, so that the clock goes on during a long call into XLA or LiteRT."""
    import tqdm  # only here, since most processes that run a model have no terminal

    class Line(tqdm.tqdm):
        monitor_interval = 0  # or else tqdm leaves a thread behind

    Line.set_lock(threading.RLock())  # its own lock would fix the start method of multiprocessing
    columns, rows = shutil.get_terminal_size()  # tqdm would show nothing on a terminal that states no size
    line = Line(
        desc=tasks[0],
        bar_format="{desc}... {elapsed_s:.0f} s",
        delay=delay,
        miniters=0,
        leave=False,
        ncols=columns - 1,
        nrows=rows,
    )
    is_done = threading.Event()

    def redraw() -> None:
        while not is_done.wait(_INTERVAL):
            line.set_description_str(": ".join(tasks), refresh=False)
            line.update(0)

    thread = threading.Thread(target=redraw, daemon=True)
    token = _tasks.set(tasks)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
        line.close()
        _tasks.reset(token)
