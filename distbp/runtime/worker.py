"""A worker owns some shards, computes on one thread, and exchanges their boundaries.

Every round and every free run has its own epoch. Within an epoch, each link's buffers carry rising
sequence numbers and hold the whole boundary, so the newest wins and late copies do no harm.
"""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distbp.runtime.report import Usage
from distbp.runtime.shard import Shard, Work

Route = tuple[int, int]  # source shard, target shard

# A shard that is further ahead of its neighbours than this many sweeps mostly repeats itself, so it
# pauses for newer boundaries, for up to a few of Ray's round trips of 2 ms.
_LEAD, _PAUSE = 1.5, 0.01


class Boundary(NamedTuple):
    source: int
    target: int
    epoch: int
    sequence: int
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Status:
    """A worker during a free run."""

    idle: bool  # it has nothing to compute and nothing to send
    ended: bool  # its loop has failed or was halted
    sent: dict[Route, int]
    applied: dict[Route, int]
    work: Work


class Worker:
    def __init__(
        self, hosts: Sequence[int], number: int, transport: Callable[[int, list[Boundary]], None]
    ) -> None:
        """`hosts` has each shard's worker. `transport` calls another worker's `deliver`."""
        self._hosts, self._number, self._transport = hosts, number, transport
        self._shards: dict[int, Any] = {}
        self._changed = threading.Condition()  # guards what other threads read or write
        self._inbox: dict[Route, Boundary] = {}
        self._usage: dict[int, Usage] = collections.defaultdict(lambda: Usage(number))
        self._halted = 0  # the latest epoch that must end
        self.begin(0)

    def load(self, build: Callable[[int, Any], Shard], number: int, rows: Any) -> None:
        self._shards[number] = build(number, rows)

    def unload(self) -> None:
        self._shards = {}

    def call(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]], epoch: int | None = None
    ) -> list[Any]:
        """Call a method of each shard; with an `epoch`, after exchanging all boundaries."""
        if epoch is not None:
            self.open_round(epoch)
            self.close_round()
        return [self._timed(number, method, *given) for number, given in arguments.items()]

    def apply(self, function: Callable[[], Any]) -> Any:
        return function()

    def usage(self) -> list[Usage]:
        own = (number for number, host in enumerate(self._hosts) if host == self._number)
        return [self._usage.pop(number, Usage(self._number)) for number in own]

    def _timed(self, number: int, method: str, *arguments: Any) -> Any:
        start = time.perf_counter()
        result = getattr(self._shards[number], method)(*arguments)
        self._usage[number].seconds += time.perf_counter() - start
        return result

    def begin(self, epoch: int) -> None:
        with self._changed:
            self._epoch, self._idle, self._ended = epoch, False, False
            self._sent: dict[Route, int] = {}
            self._applied: dict[Route, int] = {}

    def deliver(self, boundaries: Iterable[Boundary]) -> None:
        """Any thread may call this, at any time."""
        with self._changed:
            for new in boundaries:
                old = self._inbox.get(new[:2])
                if old is None or (new.epoch, new.sequence) > (old.epoch, old.sequence):
                    self._inbox[new[:2]] = new
            self._changed.notify_all()

    def halt(self, epoch: int) -> None:
        with self._changed:
            self._halted = max(self._halted, epoch)
            self._changed.notify_all()

    # Numbered rounds

    def open_round(self, epoch: int) -> None:
        self.begin(epoch)
        self._send(self._shards, always=True)

    def has_round(self) -> bool:
        """Whether every neighbour's boundary has arrived."""
        return len(self._unread()) == sum(len(s.neighbours) for s in self._shards.values())

    def close_round(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.has_round() or self._halted >= self._epoch)
        for number in self._shards:
            self._absorb(number)

    # Free running

    def run(self, epoch: int, interval: float) -> None:
        """Work until halted, sending to other workers after `interval` seconds of work.

        A long run changes slowly, so its boundaries may grow older: a share of its age.
        """
        self.begin(epoch)
        start = time.monotonic()
        due, patience, heard = 0.0, 1, self._work().sweeps
        try:
            self._send(self._shards, always=True)  # buffers of an interrupted run may be lost
            while self._halted < epoch:
                sweeps, now = self._work().sweeps, time.monotonic()
                ahead = sweeps - heard >= patience * max(_LEAD, sweeps / 6)
                if remote := ahead or now >= due:
                    due = now + min(max(interval, (now - start) / 20), 8 * interval)
                busy = self.advance(remote)
                with self._changed:
                    if not busy:
                        self._changed.wait_for(lambda: self._unread() or self._halted >= epoch)
                    elif ahead and self._sent_remotely():
                        # Small shards outrun the transport. A silent neighbour earns fewer pauses.
                        self._changed.wait_for(self._has_remote_news, _PAUSE)
                        patience *= 2
                    if self._has_remote_news():
                        patience, heard = 1, sweeps
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def advance(self, remote: bool) -> bool:
        """Let each shard read its inbox, step and send; False once none has anything to do."""
        with self._changed:
            self._idle = False
        busy = False
        for number in self._shards:
            self._absorb(number)
            busy |= self._timed(number, "step")
            self._send([number], remote=False)
        if remote or not busy:
            self._send(self._shards)
        with self._changed:
            self._idle = not busy and not self._unread()
            if self._idle:
                self._changed.notify_all()
            return not self._idle

    def status(self, epoch: int, timeout: float) -> Status:
        """Answers as soon as the worker rests, or after `timeout` seconds."""

        def resting() -> bool:
            return self._epoch == epoch and (self._ended or (self._idle and not self._unread()))

        with self._changed:
            idle = self._changed.wait_for(resting, timeout)
            ended = idle and self._ended
            return Status(idle, ended, dict(self._sent), dict(self._applied), self._work())

    def _work(self) -> Work:
        return Work.total(shard.work() for shard in self._shards.values())

    def _unread(self) -> list[Boundary]:
        with self._changed:
            return [
                boundary
                for route, boundary in self._inbox.items()
                if boundary.epoch == self._epoch and boundary.sequence > self._applied.get(route, 0)
            ]

    def _has_remote_news(self) -> bool:
        return any(boundary.source not in self._shards for boundary in self._unread())

    def _sent_remotely(self) -> bool:
        return any(target not in self._shards for _, target in self._sent)

    def _absorb(self, number: int) -> None:
        shard = self._shards[number]
        for source in shard.neighbours:
            boundary = self._inbox.get((source, number))
            if boundary is None or boundary.epoch != self._epoch:
                continue
            if boundary.sequence > self._applied.get((source, number), 0):
                shard.absorb(source, boundary.values)
                with self._changed:
                    self._applied[source, number] = boundary.sequence

    def _send(self, sources: Iterable[int], always: bool = False, remote: bool = True) -> None:
        batches: dict[int, list[Boundary]] = {}
        for source in sources:
            shard = self._shards[source]
            for target in shard.neighbours:
                if not remote and target not in self._shards:
                    continue
                values = shard.outgoing(target, always)
                if values is None:
                    continue
                with self._changed:
                    sequence = self._sent[source, target] = self._sent.get((source, target), 0) + 1
                self._usage[source].sent += values.nbytes * (target not in self._shards)
                boundary = Boundary(source, target, self._epoch, sequence, values)
                batches.setdefault(self._hosts[target], []).append(boundary)
        for host, boundaries in batches.items():
            if host == self._number:
                self.deliver(boundaries)
            else:
                self._transport(host, boundaries)
