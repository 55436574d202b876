"""What commands show: results on standard output, progress and notices on standard error."""

import contextlib
import functools
import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click

from distbp.display import aligned, plain
from distbp.options import Progress
from distbp.runtime.report import STOPPED_IMPROVING

_LOG_INTERVAL = 2.0  # seconds between lines of progress where there is no terminal


def say(text: str) -> None:
    """Print a line on standard error."""
    print(plain(text), file=sys.stderr, flush=True)


class _Notices(logging.Handler):
    """Shows each distinct message of the library once."""

    def __init__(self) -> None:
        super().__init__()
        self._say_once = functools.cache(say)

    def emit(self, record: logging.LogRecord) -> None:
        self._say_once(record.getMessage())


@contextlib.contextmanager
def notices() -> Iterator[None]:
    """Show what the library logs inside a `with` statement."""
    with contextlib.ExitStack() as stack:
        for log in map(logging.getLogger, ("distbp", "partitioner")):
            log.addHandler(handler := _Notices())
            log.setLevel(logging.INFO)
            stack.callback(log.removeHandler, handler)
        yield


@contextlib.contextmanager
def progress() -> Iterator[Callable[[Progress], None]]:
    """Yield a `progress` callback that shows the iteration and the residual."""
    with status("working") as show:

        def report(now: Progress) -> None:
            if now.sweeps:
                show(f"iteration {now.sweeps:,.1f}, residual {now.residual:.2e}")

        yield report


@contextlib.contextmanager
def status(text: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows text: as a live line on a terminal, elsewhere now and then."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(text) as live:
            yield lambda update: live.update(Text(plain(update)))
        return
    due = time.monotonic() + _LOG_INTERVAL

    def show(update: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _LOG_INTERVAL
            say(update)

    yield show


def table(rows: Iterable[Sequence[str]]) -> None:
    click.echo("\n".join(aligned(rows)))


def summary(fields: dict[str, Any], as_json: bool) -> None:
    """Print one JSON object, or a table of the fields that are not None."""
    if as_json:
        return click.echo(json.dumps(fields, allow_nan=False))
    table((name.replace("_", " "), _show(x)) for name, x in fields.items() if x is not None)


def _show(field: Any, digits: int = 10) -> str:
    if isinstance(field, bool):
        return "yes" if field else "no"
    if isinstance(field, dict):
        return ", ".join(f"{name}: {_show(value, 3)}" for name, value in field.items())
    if isinstance(field, list):
        return ", ".join(map(_show, field))
    if isinstance(field, float):
        return f"{field:.{digits}g}"
    return f"{field:,}" if isinstance(field, int) else str(field)


def finish(fields: dict[str, Any], as_json: bool, missing: str | None = None) -> None:
    """Print the summary of a solve. Exit with status 3 if it was cut short or stalled.

    `missing` says why the run lacks the answer that was asked for; that is status 3 too.
    """
    summary(fields, as_json)
    if missing or not (fields["converged"] or fields["reason"] == STOPPED_IMPROVING):
        say(missing or f"not converged ({fields['reason']}): the result may be far from the answer")
        sys.exit(3)
