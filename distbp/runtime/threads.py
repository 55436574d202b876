"""Workers in this process. Kernels release the GIL, so their threads run in parallel."""

import math
import sys
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any

from distbp.runtime.pool import S, WorkerPool
from distbp.runtime.shard import Shard, Work
from distbp.runtime.worker import Boundary, Worker


class ThreadPool(WorkerPool[S]):
    """A thread for each worker. A single worker runs on the caller's."""

    def __init__(self, shards: int, workers: int) -> None:
        super().__init__(shards, workers)
        self._workers = [Worker(self.hosts, number, self._send) for number in range(workers)]
        self._threads = [ThreadPoolExecutor(1, "distbp") for _ in range(workers * (workers > 1))]

    def load(self, build: Callable[[int, Any], Shard], rows: Callable[[int], Any]) -> None:
        def cut_and_build(number: int, _: None) -> Shard:
            return build(number, rows(number))

        hosts = enumerate(self.hosts)
        self._wait([self._start(host, Worker.load, cut_and_build, n, None) for n, host in hosts])

    def run(
        self, lockstep: bool, watch: Callable[[Work], object] = id, until: float = math.inf
    ) -> bool:
        return super().run(lockstep or not self._threads, watch, until)

    def close(self, healthy: bool = True) -> None:
        for worker in self._workers:
            worker.halt(sys.maxsize)
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.unload()

    def _send(self, worker: int, boundaries: list[Boundary]) -> None:
        self._workers[worker].deliver(boundaries)

    def _start(self, worker: int, method: Callable[..., Any], *arguments: Any) -> Any:
        if self._threads and method not in (Worker.status, Worker.halt, Worker.usage):
            return self._threads[worker].submit(method, self._workers[worker], *arguments)
        return method(self._workers[worker], *arguments)

    def _wait(self, calls: list[Any]) -> list[Any]:
        if not isinstance(calls[0], Future):
            return calls
        for call in wait(calls, return_when=FIRST_EXCEPTION).done:
            call.result()
        return [call.result() for call in calls]
