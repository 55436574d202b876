"""How a command that solves one model shows progress, times its phases and ends."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from distbp.cli import terminal
from distbp.io.files import check_output
from distbp.io.report import History, write_report
from distbp.runtime.locations import Location
from distbp.runtime.report import Report


class Monitor:
    """Follows the solve of `model`. `page` and `as_json` are the values of --report and --json."""

    def __init__(self, model: str, page: str | None, as_json: bool) -> None:
        if page:
            check_output(page, [".html"])
        self._title = str(Location.of(model)) if "://" in model else model  # without credentials
        self._page, self._as_json, self._seconds = page, as_json, dict[str, float]()

    @contextlib.contextmanager
    def progress(self) -> Iterator[History]:
        """Yield the `progress` callback for the solve."""
        with terminal.progress() as show:
            self._history = History(show)
            yield self._history

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time work outside the solve, such as reading the model."""
        start = time.perf_counter()
        yield
        self._seconds[name] = time.perf_counter() - start

    def finish(self, summary: dict[str, Any], report: Report, missing: str | None = None) -> None:
        """Write the page, if one was asked for, and end as `terminal.finish` does."""
        summary = summary | {"seconds": summary["seconds"] | self._seconds}
        if self._page:
            write_report(self._page, self._title, summary, report, self._history)
        terminal.finish(summary, self._as_json, missing)
