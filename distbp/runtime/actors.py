"""Workers as Ray actors, which send their boundaries straight to each other."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import ray

from distbp.errors import ClusterError, DistbpError
from distbp.runtime import wire
from distbp.runtime.cluster import Cluster
from distbp.runtime.team import Team
from distbp.runtime.worker import Envelope, Shard, Worker
from partitioner import jit

_MEMORY_BASE = 400 * 2**20  # an actor's interpreter and libraries, with the compiler


class ShardActor:
    """One thread computes; the others take mail and answer the driver."""

    def __init__(self) -> None:
        self._worker: Worker | None = None

    def ready(self) -> None:
        pass

    def hire(self, hosts: Sequence[int], number: int, peers: Sequence[Any]) -> None:
        def post(host: int, envelopes: list[Envelope]) -> None:
            peers[host].deliver.remote(wire.encode(envelopes))

        self._worker = Worker(hosts, number, post)

    def dismiss(self) -> None:
        self._worker = None

    def deliver(self, buffer: pa.Buffer) -> None:
        if (worker := self._worker) is not None:
            worker.deliver(wire.decode(buffer))

    def compiling(self) -> bool:
        return jit.compiling()

    def invoke(self, method: str, *arguments: Any) -> Any:
        if method == "load":
            arguments = copy.deepcopy(arguments)  # out of the read-only object store
        try:
            return getattr(self._worker, method)(*arguments)
        except DistbpError as error:
            return error  # Ray would wrap it in a traceback


class RayTeam(Team):
    interval = 0.015  # a send costs the two ends about a millisecond

    def __init__(
        self, cluster: Cluster, shards: int, workers: int | None, memory: int, timeout: float
    ) -> None:
        """`memory` is what all shards need together, in bytes."""
        super().__init__(shards, min(shards, workers or cluster.free_cores()))
        most = -(-shards // self.workers)
        share = _MEMORY_BASE + int(1.1 * memory * most / shards)
        self._cluster = cluster
        self._lease = cluster.lease(ShardActor, self.workers, share, timeout)
        self._actors = self._lease.actors[: self.workers]
        self._announced = False
        try:
            hired = enumerate(self._actors)
            self._wait([actor.hire.remote(self.hosts, n, self._actors) for n, actor in hired])
        except BaseException:
            self.close(healthy=False)
            raise

    def load(self, build: Callable[[int, Any], Shard], rows: Callable[[int], Any]) -> None:
        """Each worker builds one shard while its next is cut, so few pieces exist at once."""
        turn = [shard - self.hosts.index(host) for shard, host in enumerate(self.hosts)]
        building: dict[int, Any] = {}
        for shard in sorted(range(self.shards), key=turn.__getitem__):
            piece, host = rows(shard), self.hosts[shard]
            if host in building:
                self._wait([building[host]])
            building[host] = self._start(host, "load", build, shard, piece)
        self._wait(list(building.values()))

    def close(self, healthy: bool = True) -> None:
        actors, self._actors = self._actors, []
        if not actors or not self._cluster.connected:
            return
        try:
            if healthy:
                self._wait([actor.dismiss.remote() for actor in actors])
        except ClusterError:
            healthy = False
        self._cluster.release(self._lease, healthy)

    def _start(self, worker: int, method: str, *arguments: Any) -> Any:
        if not self._cluster.connected:
            raise ClusterError("Ray was shut down while the shards were in use")
        return self._actors[worker].invoke.remote(method, *arguments)

    def _wait(self, calls: list[Any]) -> list[Any]:
        results, waiting = {}, calls
        while waiting:
            done, waiting = ray.wait(waiting, timeout=1)
            for call in done:
                results[call] = _result(call)
            if not done:
                self._announce_compiling()
        return [results[call] for call in calls]

    def _announce_compiling(self) -> None:
        if not self._announced and self._actors and _result(self._actors[0].compiling.remote()):
            self._announced = True
            jit.announce()


def _result(call: Any) -> Any:
    try:
        result = ray.get(call)
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        raise ClusterError(f"a shard's actor was lost: {error}") from error
    if isinstance(result, DistbpError):
        raise result
    return result
