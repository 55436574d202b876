"""A pool of workers, as the driver sees it. Boundaries never pass through here."""

import abc
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, TypeVarTuple

from distbp.errors import OutputError
from distbp.runtime.locations import Location
from distbp.runtime.report import Usage
from distbp.runtime.shard import Shard, Work
from distbp.runtime.worker import Status, Worker

S = TypeVar("S", bound=Shard, covariant=True)
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

MOST_LOSSES = 5  # of one actor in one piece of work: then the cause is the work, not bad luck
_POLL = 0.2  # seconds between reports of progress; a poll costs an actor about a millisecond
epochs = itertools.count(1)  # never repeats, since actors outlive a pool


def terminated(before: Sequence[Status] | None, now: Sequence[Status]) -> bool:
    """Return True if two successive polls show all workers idle and every buffer applied.

    A poll is no snapshot, but counters only rise: if two agree, they held at once in between.
    """
    if before is None or not all(status.idle for status in (*before, *now)):
        return False
    if any((a.sent, a.applied) != (b.sent, b.applied) for a, b in zip(before, now, strict=True)):
        return False
    sent = {route: last for status in now for route, last in status.sent.items()}
    return sent == {route: last for status in now for route, last in status.applied.items()}


class WorkerPool(abc.ABC, Generic[S]):
    """Workers that hold shards of the type S. Subclasses say how a call is started and awaited.

    Calls name a method of S, as in `pool.broadcast(LoopyShard.check, threshold)`, so that mypy
    checks their arguments and results. Each shard runs its own version of that method.
    """

    interval = 0.0  # seconds of work between sends to other workers

    def __init__(self, shards: int, workers: int) -> None:
        self.shards, self.workers = shards, workers
        # Parts with close numbers tend to be neighbours.
        self.hosts = [shard * workers // shards for shard in range(shards)]

    @abc.abstractmethod
    def load(self, build: Callable[[int, Any], Shard], rows: Callable[[int], Any]) -> None:
        """Make each shard by build(number, rows(number))."""

    @abc.abstractmethod
    def close(self, healthy: bool = True) -> None:
        """Free the shards. Unless `healthy`, workers may be in the middle of anything."""

    @abc.abstractmethod
    def _start(self, worker: int, method: Callable[..., Any], *arguments: Any) -> Any:
        """Begin a call of a worker's method."""

    @abc.abstractmethod
    def _wait(self, calls: list[Any]) -> list[Any]:
        """Return the results of calls, or raise the first failure among them."""

    def replace_lost(self) -> None:
        """Bring the survivors to rest; start workers for those that were lost, and load them."""
        raise NotImplementedError("only actors can be lost")

    def everywhere(self, function: Callable[[], R]) -> list[R]:
        """Call a function once on each worker."""
        return self._everyone(Worker.apply, function)

    def broadcast(self, method: Callable[[S, *Ts], R], *arguments: *Ts) -> list[R]:
        """Call a method of every shard with the same arguments. Return the results by shard."""
        return self.scatter(method, lambda _: arguments)

    def round(self, method: Callable[[S, *Ts], R], *arguments: *Ts) -> list[R]:
        """Like `broadcast`, after every boundary has been exchanged and with nothing in flight."""
        return self.scatter(method, lambda _: arguments, exchange=True)

    def scatter(
        self,
        method: Callable[[S, *Ts], R],
        arguments: Callable[[int], tuple[*Ts]],
        exchange: bool = False,
    ) -> list[R]:
        """Like `broadcast`, or with `exchange` like `round`, with arguments(shard) for each."""
        calls, epoch = [], next(epochs) if exchange else None
        for worker, owned in itertools.groupby(range(self.shards), self.hosts.__getitem__):
            given: dict[int, Any] = {shard: arguments(shard) for shard in owned}
            calls.append(self._start(worker, Worker.call, method.__name__, given, epoch))
        return list(itertools.chain.from_iterable(self._wait(calls)))

    def usage(self) -> list[Usage]:
        """Return what each shard did since the last reading."""
        return list(itertools.chain.from_iterable(self._everyone(Worker.usage)))

    def save_state(self, generation: Location) -> list[str]:
        """Let each shard write its state. Array k of shard s is file number k * shards + s."""
        saved = []
        for files in self.scatter(Shard.try_save, lambda shard: (generation, shard, self.shards)):
            if isinstance(files, OutputError):
                raise files
            saved.append(files)
        return [file for files in zip(*saved, strict=True) for file in files]

    def load_state(self, generation: Location, files: list[str]) -> bool:
        return all(self.scatter(Shard.load, lambda shard: (generation, files, shard, self.shards)))

    def run(
        self, lockstep: bool, watch: Callable[[Work], object] = id, until: float = math.inf
    ) -> bool:
        """Let the shards step and exchange boundaries, in `lockstep` or without waiting.

        Returns True once no shard has work, and False at the monotonic time `until`.
        """
        while lockstep:
            worked, work = zip(*self.round(Shard.advance), strict=True)
            if not any(worked):
                return True
            watch(Work.total(work))
            if time.monotonic() >= until:
                return False
        epoch, before = next(epochs), None
        running = [self._start(w, Worker.run, epoch, self.interval) for w in range(self.workers)]
        while True:
            now = self._everyone(Worker.status, epoch, min(_POLL, max(until - time.monotonic(), 0)))
            if done := terminated(before, now) or any(status.ended for status in now):
                break
            watch(Work.total(status.work for status in now))
            if time.monotonic() >= until and not all(status.idle for status in now):
                break
            before = now
        self._everyone(Worker.halt, epoch)
        self._wait(running)
        return done

    def _everyone(self, method: Callable[[Worker, *Ts], R], *arguments: *Ts) -> list[R]:
        return self._wait([self._start(w, method, *arguments) for w in range(self.workers)])
