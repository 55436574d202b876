"""Starting a team. Only here is Ray imported, and only if it is wanted."""

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from distbp.errors import ActorLostError, ClusterError
from distbp.runtime.team import MOST_LOSSES, Team, cores
from distbp.runtime.threads import ThreadTeam

_P = ParamSpec("_P")
_T = TypeVar("_T")


def warm_up(on_ray: bool, address: str | None) -> None:
    """An embedded Ray starts in the background while the caller goes on."""
    if on_ray:
        from distbp.runtime import cluster

        cluster.connect(address)


def restarting(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For work that takes a few passes: after the loss of an actor, begin again with a new team."""

    @functools.wraps(function)
    def attempt(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        for _ in range(MOST_LOSSES):
            try:
                return function(*arguments, **keywords)
            except ActorLostError as error:
                logging.getLogger(__name__).warning("starting again: %s", cause := error)
        raise ClusterError(f"gave up after {MOST_LOSSES} attempts: {cause}") from cause

    return attempt


def start(
    shards: int, memory: int, on_ray: bool, workers: int | None, address: str | None, timeout: float
) -> Team:
    """`memory` is what all shards need together, in bytes."""
    if not on_ray:
        return ThreadTeam(shards, min(workers or cores(), shards))
    from distbp.runtime import actors, cluster

    return actors.RayTeam(cluster.connect(address), shards, workers, memory, timeout)
