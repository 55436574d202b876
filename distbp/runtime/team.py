"""A team of workers, as the driver sees it. Boundaries never pass through here."""

import abc
import collections
import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distbp.errors import ActorLostError, ClusterError
from distbp.runtime.cpus import cores
from distbp.runtime.worker import Progress, Shard, Status, Usage

PerShard = Callable[[int], tuple[Any, ...]] | Sequence[tuple[Any, ...]]
Watcher = Callable[[Progress], None]

MOST_LOSSES = 5  # of one actor in one piece of work
_POLL = 0.2  # seconds between reports of progress
_epochs = itertools.count(1)  # never repeats, since actors outlive a team


def new_epoch() -> int:
    return next(_epochs)


def in_parallel(
    function: Callable[[Any], Any], items: Sequence[Any], threads: int = 0
) -> list[Any]:
    """A map on up to `threads` threads, or one a core. A single item stays on this one."""
    if len(items) < 2 or (threads := min(threads or cores(), len(items))) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def terminated(before: Sequence[Status] | None, now: Sequence[Status]) -> bool:
    """Whether two successive polls show all workers idle and each link's latest buffer applied.

    A poll is no snapshot, but counters only rise: if two agree, they held at once in between.
    """
    if before is None or not all(status.idle for status in (*before, *now)):
        return False
    if any((a.sent, a.applied) != (b.sent, b.applied) for a, b in zip(before, now, strict=True)):
        return False
    sent = {route: last for status in now for route, last in status.sent.items()}
    return sent == {route: last for status in now for route, last in status.applied.items()}


class Team(abc.ABC):
    """Subclasses say how a worker's method is started and how its result is awaited."""

    interval = 0.0  # seconds of work between sends to other workers

    def __init__(self, shards: int, workers: int) -> None:
        self.shards, self.workers, self.restarts = shards, workers, 0
        # Parts with close numbers tend to be neighbours.
        self.hosts = [shard * workers // shards for shard in range(shards)]

    @abc.abstractmethod
    def load(self, build: Callable[[int, Any], Shard], rows: Callable[[int], Any]) -> None:
        """Make each shard by build(number, rows(number))."""

    @abc.abstractmethod
    def close(self, healthy: bool = True) -> None:
        """Free the shards. Unless `healthy`, workers may be in the middle of anything."""

    @abc.abstractmethod
    def _start(self, worker: int, method: str, *arguments: Any) -> Any:
        """Begin a call of a `Worker` method."""

    @abc.abstractmethod
    def _wait(self, calls: list[Any]) -> list[Any]:
        """The results of calls, or the first failure among them."""

    def _everyone(self, method: str, *arguments: Any) -> list[Any]:
        return self._wait([self._start(w, method, *arguments) for w in range(self.workers)])

    def _by_shard(self, answers: list[dict[int, Any]]) -> list[Any]:
        return [answers[host][shard] for shard, host in enumerate(self.hosts)]

    def call(self, method: str, arguments: PerShard | None = None) -> Any:
        """Call a method of every shard, with arguments(shard); return the results by shard."""
        return self._to_each("call", (method,), arguments)

    def tell(self, method: str, *arguments: Any) -> list[Any]:
        """Like `call`, with the same arguments for all."""
        return self.call(method, [arguments] * self.shards)

    def _to_each(self, name: str, common: tuple[Any, ...], arguments: PerShard | None) -> list[Any]:
        calls, of = [], arguments.__getitem__ if isinstance(arguments, Sequence) else arguments
        for worker in range(self.workers):
            owned = [shard for shard, host in enumerate(self.hosts) if host == worker]
            given = {shard: of(shard) if of else () for shard in owned}
            calls.append(self._start(worker, name, *common, given))
        return self._by_shard(self._wait(calls))

    def round(self, method: str | None, *arguments: Any) -> list[Any]:
        """Like `call`, after every boundary has been exchanged and with nothing in flight."""
        return self._by_shard(self._everyone("round", next(_epochs), method, *arguments))

    def round_each(self, method: str, arguments: PerShard) -> Any:
        """A round in which each shard has its own arguments."""
        return self._to_each("round_each", (next(_epochs), method), arguments)

    def everywhere(self, function: Callable[[], Any]) -> list[Any]:
        """Call a function once in each worker's process."""
        return [function()]

    def usage(self) -> list[Usage]:
        """By shard, since the last reading."""
        return self._by_shard(self._everyone("usage"))

    def final_usage(self) -> list[Usage]:
        """For when the answer is in hand: a loss then costs only that actor's figures."""
        return self.recovering(lambda _: self.usage())

    def recovering(self, work: Callable[[bool], Any]) -> Any:
        """work(again), started again after each loss of an actor, once that has been replaced."""
        losses = collections.Counter[int]()
        while True:
            try:
                if losses:
                    self._recover()
                return work(bool(losses))
            except ActorLostError as error:
                losses[error.worker] += 1
                self.restarts += 1
                if losses[error.worker] >= MOST_LOSSES:
                    raise ClusterError(f"gave up after {MOST_LOSSES} attempts: {error}") from error

    def _recover(self) -> None:
        raise NotImplementedError("only actors can be lost")

    def run_in_rounds(self, watch: Watcher, until: float = math.inf) -> bool:
        """Exchange and step in lockstep. True once no shard has work; False at the time `until`."""
        while True:
            worked, progress = zip(*self.round(None), strict=True)
            if not any(worked):
                return True
            watch(Progress.combine(progress))
            if time.monotonic() >= until:
                return False

    def run_free(self, watch: Watcher, until: float = math.inf) -> bool:
        """Like `run_in_rounds`, with workers that do not wait for each other."""
        epoch = next(_epochs)
        running = [self._start(w, "run", epoch, self.interval) for w in range(self.workers)]
        before = None
        while True:
            now = self._everyone("status", epoch, _POLL)
            if done := terminated(before, now) or any(status.ended for status in now):
                break
            watch(Progress.combine(status.progress for status in now))
            if time.monotonic() >= until and not all(status.idle for status in now):
                break
            before = now
        self._everyone("halt", epoch)
        self._wait(running)
        return done
