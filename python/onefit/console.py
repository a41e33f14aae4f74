"""Log lines and progress bars. Both go to standard error."""

import codecs
import io
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _UnlessConfigured(logging.Handler):
    """Prints until the program sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(f"onefit: {record.getMessage()}", file=sys.stderr)


log = logging.getLogger("onefit")
log.setLevel(logging.INFO)
log.addHandler(_UnlessConfigured())


@contextmanager
def without_rope_advice() -> Iterator[None]:
    """While transformers reads a config for us. It finds fault with Phi-3's own, and the engine checks RoPE itself."""
    logger = logging.getLogger("transformers.modeling_rope_utils")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def printable(text: str) -> str:
    """Control codes from data or from a model must not reach the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)


def _spell_in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].replace("⟦", "[[").replace("⟧", "]]")  # A preview's marks.
    return text.encode("ascii", "backslashreplace").decode(), error.end


def escape_what_stdout_cannot_encode() -> None:
    codecs.register_error("onefit", _spell_in_ascii)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="onefit")


@contextmanager
def progress_bar(label: str, *, enabled: bool) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the work done and the total. The bar is drawn only on a terminal."""
    if not (enabled and sys.stderr.isatty()):
        yield lambda done, total: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
