"""Workers in this process. Kernels release the GIL, so their threads run in parallel."""

import math
import sys
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any

from distbp.runtime.team import Team, Watcher
from distbp.runtime.worker import Envelope, Shard, Worker


class ThreadTeam(Team):
    def __init__(self, shards: int, workers: int) -> None:
        super().__init__(shards, workers)
        self._workers = [Worker(self.hosts, number, self._post) for number in range(workers)]
        self._threads = [ThreadPoolExecutor(1, "distbp") for _ in range(workers * (workers > 1))]

    def load(self, build: Callable[[int, Any], Shard], rows: Callable[[int], Any]) -> None:
        def cut_and_build(number: int, _: None) -> Shard:
            return build(number, rows(number))

        hosts = enumerate(self.hosts)
        self._wait([self._start(host, "load", cut_and_build, shard, None) for shard, host in hosts])

    def run_free(self, watch: Watcher, until: float = math.inf) -> bool:
        return (super().run_free if self._threads else self.run_in_rounds)(watch, until)

    def close(self, healthy: bool = True) -> None:
        for worker in self._workers:
            worker.halt(sys.maxsize)
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)
        self._workers = []

    def _post(self, worker: int, envelopes: list[Envelope]) -> None:
        self._workers[worker].deliver(envelopes)

    def _start(self, worker: int, method: str, *arguments: Any) -> Any:
        function = getattr(self._workers[worker], method)
        if self._threads and method not in ("status", "halt", "usage"):
            return self._threads[worker].submit(function, *arguments)
        return function(*arguments)

    def _wait(self, calls: list[Any]) -> list[Any]:
        if not isinstance(calls[0], Future):
            return calls
        for call in wait(calls, return_when=FIRST_EXCEPTION).done:
            call.result()
        return [call.result() for call in calls]
