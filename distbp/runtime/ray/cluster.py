"""The connection to Ray, and the actors that are kept between solves."""

import dataclasses
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import ray

from distbp.errors import ClusterError
from distbp.runtime.cpus import cores
from distbp.runtime.pool import MOST_LOSSES
from distbp.runtime.ray.embedded import EmbeddedRay, session

log = logging.getLogger(__name__)

# Seconds until unused actors give their cores back to a shared cluster. Starting them anew takes
# a second or two, which is little for a caller who pauses this long.
_IDLE = 10.0
_FIRST_NOTICE = 5.0  # seconds of waiting, more than that start takes, until the user is told
_MEMORY_STEP = 2**28  # requests are rounded up, so that a similar solve can reuse the actors


@dataclasses.dataclass(eq=False)
class Lease:
    """Actors that one solve has to itself."""

    actors: list[Any]
    memory: int  # bytes reserved by each
    new_actor: Callable[[], Any]

    def restart(self, number: int) -> None:
        ray.kill(self.actors[number])
        self.actors[number] = self.new_actor()


class Cluster:
    """The Ray that this process uses. Make it with `connect`."""

    def __init__(self, address: str | None) -> None:
        self.address = address
        self.embedded: EmbeddedRay | None = None
        self._ours = not ray.is_initialized()
        self._session: Any = None
        self._idle: Lease | None = None
        if self._ours and address in (None, "local"):
            self.embedded = EmbeddedRay(cores())  # starts in the background
            return
        if self._ours:
            try:
                ray.init(address, logging_level=logging.ERROR)
            except UnicodeEncodeError as error:  # Ray names the job after the command line
                raise ClusterError("Ray takes only command lines in UTF-8") from error
            except Exception as error:
                raise ClusterError(f"could not connect to Ray at {address}: {error}") from error
        self._session = session()

    @property
    def connected(self) -> bool:
        """False once this connection has been shut down, by anyone."""
        return self.embedded.running if self.embedded else session() == self._session

    def free_cores(self) -> int:
        """Return the CPUs that a solve could have now, counting those of our idle actors."""
        if self.embedded:
            return cores()
        with _lock:
            idle = len(self._idle.actors) if self._idle else 0
        total = int(ray.cluster_resources().get("CPU", 0))
        return max(1, min(total, idle + int(ray.available_resources().get("CPU", 0))))

    def lease(self, kind: type, count: int, memory: int, timeout: float) -> Lease:
        """Return `count` running actors with `memory` bytes each, reusing idle ones if it can."""
        if self.embedded:
            self.embedded.wait()
        with _lock:
            idle, self._idle = self._idle, None
        if idle and len(idle.actors) >= count and idle.memory >= memory and _alive(idle):
            return dataclasses.replace(idle)  # a new one, which no old timer can expire
        self._end(idle)
        memory = -(-memory // _MEMORY_STEP) * _MEMORY_STEP
        cpu = "" if self.embedded else "1 CPU and "
        request = f"{count} actors with {cpu}{memory / 2**30:.2f} GiB each"
        if self.embedded and count * memory > (room := ray.cluster_resources()["memory"]):
            raise ClusterError(
                f"this solve needs {request}, and the embedded Ray has {room / 2**30:.2f} GiB: "
                "use fewer workers, a cluster, or no shards"
            )
        # An embedded Ray has the machine to itself, and must not block the user's own tasks.
        new = _actor_class(kind).options(num_cpus=0 if self.embedded else 1, memory=memory).remote
        lease = Lease([new() for _ in range(count)], memory, new)
        try:
            self._place(lease, range(count), request, timeout)
        except BaseException:
            self._end(lease)
            raise
        return lease

    def replace(self, lease: Lease, numbers: list[int], timeout: float) -> None:
        """End these of the lease's actors, and start others wherever there is room."""
        for number in numbers:
            lease.restart(number)
        self._place(lease, numbers, f"{len(numbers)} replacement actors", timeout)

    def _place(self, lease: Lease, numbers: Iterable[int], request: str, timeout: float) -> None:
        """Wait until these actors run. One sent to a node that has just died is started again."""
        start, notice, failures = time.monotonic(), min(_FIRST_NOTICE, timeout / 2), 0
        waiting = {lease.actors[number].ready.remote(): number for number in numbers}
        while waiting:
            left = start + min(notice, timeout) - time.monotonic()
            done = ray.wait(list(waiting), timeout=max(left, 0))[0]
            for call in done:
                number = waiting.pop(call)
                try:
                    ray.get(call)
                except ray.exceptions.RayError as error:
                    if (failures := failures + 1) >= MOST_LOSSES * len(lease.actors):
                        raise ClusterError(
                            f"an actor could not start; is distbp installed on every node? {error}"
                        ) from error
                    lease.restart(number)
                    waiting[lease.actors[number].ready.remote()] = number
            if not done:
                _report_pending(f"{len(waiting)} of {request}", timeout, final=notice >= timeout)
                notice *= 2

    def release(self, lease: Lease, healthy: bool) -> None:
        """Keep healthy actors for the next solve, and end others."""
        if not healthy:
            return self._end(lease)
        with _lock:
            idle, self._idle = self._idle, lease
        self._end(idle)
        if not self.embedded:
            timer = threading.Timer(_IDLE, self._expire, [lease])
            timer.daemon = True
            timer.start()

    def close(self) -> None:
        """End the idle actors, and Ray too if it was started or connected here."""
        if self.embedded:
            self.embedded.stop()
        elif self.connected:
            self._expire(self._idle)
            if self._ours:
                ray.shutdown()

    def _expire(self, lease: Lease | None) -> None:
        with _lock:
            if self._idle is lease:
                self._idle = None
                self._end(lease)

    def _end(self, lease: Lease | None) -> None:
        for actor in lease.actors if lease and self.connected else ():
            ray.kill(actor)


_lock = threading.RLock()
_current: Cluster | None = None


def connect(address: str | None) -> Cluster:
    """Return the Ray at `address`, else the connected one, RAY_ADDRESS or an embedded one."""
    global _current
    with _lock:
        moved = _current is not None and _current._ours and address not in (None, _current.address)
        if _current is not None and (moved or not _current.connected):
            shutdown()
        if _current is None:
            _current = Cluster(address or os.environ.get("RAY_ADDRESS") or None)
        return _current


def shutdown() -> None:
    """Close the present connection, if there is one."""
    global _current
    with _lock:
        cluster, _current = _current, None
        if cluster is not None:
            cluster.close()


@functools.cache
def _actor_class(kind: type) -> Any:
    # One thread computes, and the rest take boundaries and the driver's calls meanwhile. Task
    # events are off because Ray would keep a record of each of a solve's thousands of calls.
    return ray.remote(max_concurrency=6, enable_task_events=False)(kind)


def _alive(lease: Lease) -> bool:
    try:
        # Idle actors answer in milliseconds, and giving up wrongly only costs new ones.
        ray.get([actor.ready.remote() for actor in lease.actors], timeout=10)
    except ray.exceptions.RayError:
        return False
    return True


def _report_pending(actors: str, timeout: float, final: bool) -> None:
    free = ray.available_resources()
    state = (
        f"{actors} pending; the cluster has {free.get('CPU', 0):g} CPUs "
        f"and {free.get('memory', 0) / 2**30:.2f} GiB free"
    )
    if final:
        raise ClusterError(
            f"gave up after {timeout:g} s with {state}. "
            "Change workers or shards, add nodes, or raise the placement timeout"
        )
    log.warning("waiting for Ray, up to %g s: %s", timeout, state)
