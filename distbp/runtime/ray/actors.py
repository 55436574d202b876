"""Workers as Ray actors, which send their boundaries straight to each other."""

import contextlib
import copy
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import ray

from distbp import jit
from distbp.errors import ActorLostError, ClusterError, DistbpError
from distbp.options import Options
from distbp.runtime import wire
from distbp.runtime.pool import S, WorkerPool, epochs
from distbp.runtime.ray import cluster, outcome
from distbp.runtime.shard import Shard
from distbp.runtime.worker import Boundary, Worker

log = logging.getLogger(__name__)

_MEMORY_BASE = 400 * 2**20  # an actor's interpreter and libraries, with the compiler
# Seconds without an answer after which an actor counts as lost: over twice the longest compilation,
# 26 s, during which it may not answer.
SILENCE = 60.0


class ShardActor:
    """One thread computes; the others take boundaries and answer the driver."""

    def __init__(self) -> None:
        self._worker: Worker | None = None

    def ready(self) -> None:
        pass

    def configure(
        self, hosts: Sequence[int], number: int, peers: Sequence[Any], anew: bool
    ) -> None:
        self._peers = peers
        if anew:
            self._worker = Worker(hosts, number, self._transport)

    def unload(self) -> None:
        self._worker = None

    @ray.method(max_task_retries=-1)  # a link may be down for a while, and copies do no harm
    def deliver(self, buffer: pa.Buffer) -> None:
        if (worker := self._worker) is not None:
            worker.deliver(wire.decode(buffer))

    def compiling(self) -> bool:
        return jit.compiling()

    def invoke(self, method: str, *arguments: Any) -> Any:
        if method == "load":
            arguments = copy.deepcopy(arguments)  # out of the read-only object store
        return outcome(getattr(self._worker, method), *arguments)

    def _transport(self, host: int, boundaries: list[Boundary]) -> None:
        self._peers[host].deliver.remote(wire.encode(boundaries))


class ActorPool(WorkerPool[S]):
    """An actor for each worker."""

    interval = 0.015  # a send costs the two ends about a millisecond

    def __init__(self, shards: int, memory: int, options: Options) -> None:
        """`memory` is what all shards need together, in bytes."""
        self._cluster, self._timeout = cluster.connect(options.address), options.placement_timeout
        super().__init__(shards, min(shards, options.workers or self._cluster.free_cores()))
        most = -(-shards // self.workers)
        share = _MEMORY_BASE + int(1.1 * memory * most / shards)
        self._lease = self._cluster.lease(ShardActor, self.workers, share, self._timeout)
        self._actors = self._lease.actors[: self.workers]
        self._open: dict[Any, int] = {}  # the calls under way, with their workers
        self._lost: set[int] = set()
        self._new = set(range(self.workers))  # the workers that hold no shards yet

    def load(self, build: Callable[[int, Any], Shard], rows: Callable[[int], Any]) -> None:
        self._source = (build, rows)
        self._fill()

    def close(self, healthy: bool = True) -> None:
        actors, self._actors = self._actors, []
        if not actors or not self._cluster.connected:
            return
        try:
            if healthy:
                ray.get([actor.unload.remote() for actor in actors], timeout=SILENCE)
        except ray.exceptions.RayError:
            healthy = False
        self._cluster.release(self._lease, healthy)

    def _fill(self) -> None:
        """Each new worker builds one shard while its next is cut, so few pieces exist at once."""
        given = ((self.hosts, n, self._actors, n in self._new) for n in range(self.workers))
        self._wait([self._call(n, "configure", *own) for n, own in enumerate(given)])
        build, rows = self._source
        turn = [shard - self.hosts.index(host) for shard, host in enumerate(self.hosts)]
        building: dict[int, Any] = {}
        for shard in sorted(range(self.shards), key=turn.__getitem__):
            if (host := self.hosts[shard]) in self._new:
                piece = rows(shard)
                if host in building:
                    self._wait([building[host]])
                building[host] = self._start(host, Worker.load, build, shard, piece)
        self._wait(list(building.values()))
        self._new.clear()

    def replace_lost(self) -> None:
        while True:
            epoch = next(epochs)
            with contextlib.suppress(ActorLostError):
                alive = [worker for worker in range(self.workers) if worker not in self._lost]
                halts = [self._start(worker, Worker.halt, epoch) for worker in alive]
                calls = [call for call, worker in self._open.items() if worker in alive]
                self._wait(halts + calls, strict=False)
                break
        self._open.clear()
        log.warning("replacing %d lost of %d actors", len(self._lost), self.workers)
        self._cluster.replace(self._lease, sorted(self._lost), self._timeout)
        self._actors = self._lease.actors[: self.workers]
        self._new |= self._lost
        self._lost.clear()
        self._fill()

    def _start(self, worker: int, method: Callable[..., Any], *arguments: Any) -> Any:
        return self._call(worker, "invoke", method.__name__, *arguments)

    def _call(self, worker: int, name: str, *arguments: Any) -> Any:
        if not self._cluster.connected:
            raise ClusterError("Ray was shut down while the shards were in use")
        call = getattr(self._actors[worker], name).remote(*arguments)
        self._open[call] = worker
        return call

    def _wait(self, calls: list[Any], strict: bool = True) -> list[Any]:
        """Unless `strict`, only the loss of an actor counts as a failure."""
        results, waiting, pings = {}, list(dict.fromkeys(calls)), dict[int, tuple[Any, float]]()
        while waiting:
            done, waiting = ray.wait(waiting, timeout=1)
            for call in done:
                results[call] = self._result(call, self._open.pop(call), strict)
            if not done:
                self._listen(pings)
        return [results[call] for call in calls]

    def _listen(self, pings: dict[int, tuple[Any, float]]) -> None:
        """Keep one question open with each actor, to notice silence, loss and compiling."""
        for worker in set(range(self.workers)) - self._lost:
            if worker in pings and ray.wait([pings[worker][0]], timeout=0)[0]:
                if self._result(pings.pop(worker)[0], worker, True):
                    jit.announce()
            elif worker in pings and time.monotonic() > pings[worker][1]:
                raise self._loss(worker, f"it gave no answer for {SILENCE:g} s")
            if worker not in pings:
                pings[worker] = self._actors[worker].compiling.remote(), time.monotonic() + SILENCE

    def _result(self, call: Any, worker: int, strict: bool) -> Any:
        try:
            result = ray.get(call)
        except ray.exceptions.RayTaskError:
            if strict:
                raise
            return None
        except ray.exceptions.RayError as error:
            raise self._loss(worker, " ".join(str(error).split())) from error
        if isinstance(result, DistbpError) and strict:
            raise result
        return result

    def _loss(self, worker: int, cause: str) -> ActorLostError:
        self._lost.add(worker)
        first = self.hosts.index(worker)
        last = first + self.hosts.count(worker) - 1
        return ActorLostError(f"the actor of shards {first} to {last} was lost: {cause}", worker)
