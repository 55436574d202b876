"""A worker owns some shards, computes on one thread, and exchanges their boundaries.

Every round and every free run has its own epoch. Within an epoch, each link's buffers carry rising
sequence numbers and hold the whole boundary, so the newest wins and late copies do no harm.
"""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

Route = tuple[int, int]  # source shard, target shard

_LEAD = 1.5  # sweeps' worth of work on one set of boundaries before pausing for newer ones
_PAUSE = 0.01  # seconds


class Progress(NamedTuple):
    residual: float  # of the latest work: an estimate
    updates: int
    messages: int

    @property
    def sweeps(self) -> float:
        return self.updates / max(self.messages, 1)

    @classmethod
    def combine(cls, parts: Iterable["Progress"]) -> "Progress":
        residuals, updates, messages = zip(*parts, strict=True)
        return cls(max(residuals), sum(updates), sum(messages))


@dataclasses.dataclass
class Usage:
    """What one shard did."""

    worker: int
    seconds: float = 0.0  # computing
    sent: int = 0  # bytes of boundaries, to other workers


class Shard(Protocol):
    neighbours: list[int]

    def step(self) -> bool:
        """Do a bounded amount of work; False if there is none."""

    def outgoing(self, neighbour: int, always: bool) -> np.ndarray | None:
        """A copy of the whole boundary towards `neighbour`; unless `always`, only if it is news."""

    def absorb(self, neighbour: int, values: np.ndarray) -> None: ...

    def progress(self) -> Progress: ...


class Envelope(NamedTuple):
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
    progress: Progress


class Worker:
    def __init__(
        self, hosts: Sequence[int], number: int, post: Callable[[int, list[Envelope]], None]
    ) -> None:
        """`hosts` has each shard's worker; `post` carries envelopes to another's `deliver`."""
        self._hosts, self._number, self._post = hosts, number, post
        self._shards: dict[int, Any] = {}
        self._changed = threading.Condition()  # guards what other threads read or write
        self._mail: dict[Route, Envelope] = {}
        self._usage: dict[int, Usage] = collections.defaultdict(lambda: Usage(number))
        self._halted = 0  # the latest epoch that must end
        self.begin(0)

    def load(self, build: Callable[[int, Any], Shard], number: int, rows: Any) -> None:
        self._shards[number] = build(number, rows)

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        return {n: self._timed(n, method, *given) for n, given in arguments.items()}

    def usage(self) -> dict[int, Usage]:
        return {number: self._usage.pop(number, Usage(self._number)) for number in self._shards}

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

    def deliver(self, envelopes: Iterable[Envelope]) -> None:
        """Any thread may call this, at any time."""
        with self._changed:
            for new in envelopes:
                old = self._mail.get(new[:2])
                if old is None or (new.epoch, new.sequence) > (old.epoch, old.sequence):
                    self._mail[new[:2]] = new
            self._changed.notify_all()

    def halt(self, epoch: int) -> None:
        with self._changed:
            self._halted = max(self._halted, epoch)
            self._changed.notify_all()

    # Numbered rounds

    def round(self, epoch: int, method: str | None, *arguments: Any) -> dict[int, Any]:
        """Exchange all boundaries, then call `method` on each shard, or else let each step."""
        self.open_round(epoch)
        return self.close_round(method, *arguments)

    def round_each(
        self, epoch: int, method: str, arguments: Mapping[int, tuple[Any, ...]]
    ) -> dict[int, Any]:
        self.round(epoch, "progress")
        return self.call(method, arguments)

    def open_round(self, epoch: int) -> None:
        self.begin(epoch)
        self._send(self._shards, always=True)

    def has_round(self) -> bool:
        """Whether every neighbour's boundary has arrived."""
        return len(self._unread()) == sum(len(s.neighbours) for s in self._shards.values())

    def close_round(self, method: str | None, *arguments: Any) -> dict[int, Any]:
        with self._changed:
            self._changed.wait_for(lambda: self.has_round() or self._halted >= self._epoch)
        for number in self._shards:
            self._absorb(number)
        if method is None:
            return {
                n: (self._timed(n, "step"), shard.progress()) for n, shard in self._shards.items()
            }
        return self.call(method, dict.fromkeys(self._shards, arguments))

    # Free running

    def run(self, epoch: int, interval: float) -> None:
        """Work until halted, sending to other workers after `interval` seconds of work.

        A long run changes slowly, so its boundaries may grow older: a share of its age.
        """
        self.begin(epoch)
        start = time.monotonic()
        due, patience, heard = 0.0, 1, self._progress().sweeps
        try:
            self._send(self._shards, always=True)  # mail of an interrupted run may be lost
            while self._halted < epoch:
                sweeps, now = self._progress().sweeps, time.monotonic()
                ahead = sweeps - heard >= patience * max(_LEAD, sweeps / 6)
                if remote := ahead or now >= due:
                    due = now + min(max(interval, (now - start) / 20), 8 * interval)
                busy = self.advance(remote)
                with self._changed:
                    if not busy:
                        self._changed.wait_for(lambda: self._unread() or self._halted >= epoch)
                    elif ahead and self._sent_abroad():
                        # Small shards outrun their mail. A silent neighbour earns fewer pauses.
                        self._changed.wait_for(self._news_from_abroad, _PAUSE)
                        patience *= 2
                    if self._news_from_abroad():
                        patience, heard = 1, sweeps
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def advance(self, remote: bool) -> bool:
        """Let each shard read its mail, step and send; False once none has anything to do."""
        with self._changed:
            self._idle = False
        busy = False
        for number in self._shards:
            self._absorb(number)
            busy |= self._timed(number, "step")
            self._send([number], abroad=False)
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
            return Status(idle, ended, dict(self._sent), dict(self._applied), self._progress())

    def _progress(self) -> Progress:
        return Progress.combine(shard.progress() for shard in self._shards.values())

    def _unread(self) -> list[Envelope]:
        with self._changed:
            return [
                envelope
                for route, envelope in self._mail.items()
                if envelope.epoch == self._epoch and envelope.sequence > self._applied.get(route, 0)
            ]

    def _news_from_abroad(self) -> bool:
        return any(envelope.source not in self._shards for envelope in self._unread())

    def _sent_abroad(self) -> bool:
        return any(target not in self._shards for _, target in self._sent)

    def _absorb(self, number: int) -> None:
        shard = self._shards[number]
        for source in shard.neighbours:
            envelope = self._mail.get((source, number))
            if envelope is None or envelope.epoch != self._epoch:
                continue
            if envelope.sequence > self._applied.get((source, number), 0):
                shard.absorb(source, envelope.values)
                with self._changed:
                    self._applied[source, number] = envelope.sequence

    def _send(self, sources: Iterable[int], always: bool = False, abroad: bool = True) -> None:
        batches: dict[int, list[Envelope]] = {}
        for source in sources:
            shard = self._shards[source]
            for target in shard.neighbours:
                if not abroad and target not in self._shards:
                    continue
                values = shard.outgoing(target, always)
                if values is None:
                    continue
                with self._changed:
                    sequence = self._sent[source, target] = self._sent.get((source, target), 0) + 1
                self._usage[source].sent += values.nbytes * (target not in self._shards)
                envelope = Envelope(source, target, self._epoch, sequence, values)
                batches.setdefault(self._hosts[target], []).append(envelope)
        for host, envelopes in batches.items():
            if host == self._number:
                self.deliver(envelopes)
            else:
                self._post(host, envelopes)
