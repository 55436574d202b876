"""Independent jobs as Ray tasks. Ray runs one again if its worker or node is lost."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distbp.errors import ClusterError, DistbpError
from distbp.runtime.ray import cluster, outcome

_GRACE = 2.5  # seconds; twice this is half of what Docker allows between SIGTERM and SIGKILL


_run = ray.remote(max_retries=2)(outcome)


class Tasks:
    """Runs up to `workers` jobs at once: by default two for each free core, so none idles."""

    def __init__(self, address: str | None, workers: int | None) -> None:
        connected = cluster.connect(address)
        if connected.embedded:
            connected.embedded.wait()
        self._window = workers or 2 * connected.free_cores()

    def outcomes(
        self, function: Callable[..., Any], jobs: Iterable[tuple[Any, ...]]
    ) -> Iterator[tuple[int, Any]]:
        """Yield each job's number and its result or `DistbpError`, as the jobs finish."""
        waiting, running = enumerate(jobs), dict[Any, int]()
        try:
            while True:
                for number, arguments in itertools.islice(waiting, self._window - len(running)):
                    running[_run.remote(function, *arguments)] = number
                if not running:
                    return
                (done,), _ = ray.wait(list(running))
                yield running.pop(done), _fetch(done)
        finally:
            if running and ray.is_initialized():
                _stop(list(running))

    def map(self, function: Callable[..., Any], jobs: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Return the jobs' results in order, or raise the first failure.

        After a failure the running jobs finish, so the caller can remove what they wrote.
        """
        results, failed = {}, False
        started = itertools.takewhile(lambda _: not failed, jobs)
        for number, result in self.outcomes(function, started):
            results[number] = result
            failed |= isinstance(result, DistbpError)
        return [_checked(results[number]) for number in range(len(results))]

    def keep(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
        """Run a function that returns (small, large). Return `small` and an ObjectRef to `large`.

        Passed to a later job, the reference becomes the value. The driver never holds that.
        """
        small, large = _pair.remote(function, *arguments)
        return _checked(_fetch(small)), large

    def on_every_node(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Return the function's result on each node that has CPUs."""
        nodes = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
        strategies = [NodeAffinitySchedulingStrategy(node, soft=True) for node in nodes]
        tasks = [_run.options(num_cpus=0, scheduling_strategy=s) for s in strategies]
        calls = [task.remote(function, *arguments) for task in tasks]
        return [_checked(_fetch(call)) for call in calls]


@ray.remote(max_retries=2, num_returns=2)
def _pair(function: Callable[..., Any], *arguments: Any) -> Any:
    pair = outcome(function, *arguments)
    return (pair, None) if isinstance(pair, DistbpError) else pair


def _stop(calls: list[Any]) -> None:
    """Return once these tasks have stopped writing, so that the caller can remove their files.

    Short tasks may finish: Ray aborts the driver if a task is cancelled just as its reply arrives.
    """
    if late := ray.wait(calls, num_returns=len(calls), timeout=_GRACE)[1]:
        for call in late:
            ray.cancel(call, force=True)
        ray.wait(late, num_returns=len(late), timeout=_GRACE)


def _fetch(call: Any) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        return ClusterError(f"a task failed: {error.cause!r}")
    except ray.exceptions.RayError as error:
        return ClusterError(f"a task was lost three times: {' '.join(str(error).split())}")


def _checked(result: Any) -> Any:
    if isinstance(result, DistbpError):
        raise result
    return result
