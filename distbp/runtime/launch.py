"""Starting a team. Only here is Ray imported, and only if it is wanted."""

from distbp.runtime.team import Team, cores
from distbp.runtime.threads import ThreadTeam


def warm_up(on_ray: bool, address: str | None) -> None:
    """An embedded Ray starts in the background while the caller goes on."""
    if on_ray:
        from distbp.runtime import cluster

        cluster.connect(address)


def start(
    shards: int, memory: int, on_ray: bool, workers: int | None, address: str | None, timeout: float
) -> Team:
    """`memory` is what all shards need together, in bytes."""
    if not on_ray:
        return ThreadTeam(shards, min(workers or cores(), shards))
    from distbp.runtime import actors, cluster

    return actors.RayTeam(cluster.connect(address), shards, workers, memory, timeout)
