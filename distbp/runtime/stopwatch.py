"""Seconds by phase."""

import collections
import contextlib
import time
from collections.abc import Iterator


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - start

    def read(self) -> dict[str, float]:
        """The phases since the last reading."""
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds
