"""Progress callbacks that make something go wrong."""

import os
import signal

import psutil


def own_actors():
    """Without those that an earlier test paused, which Ray takes a while to end."""
    children = psutil.Process().children(recursive=True)
    actors = [p for p in children if p.name().startswith("ray::ShardActor")]
    return [actor for actor in actors if actor.status() not in ("zombie", "stopped")]


def kill_an_actor(number=signal.SIGKILL, times=1, after=0):
    """Signals one of this process's actors, or with several `times` all of them."""
    left = [times]

    def strike(progress):
        if left[0] > 0 and progress.sweeps >= after:
            left[0] -= 1
            for actor in own_actors()[: 1 if times == 1 else None]:
                os.kill(actor.pid, number)

    return strike


def interrupt(after=0):
    """Acts as Ctrl-C does."""

    def stop(progress):
        if progress.sweeps > after:
            raise KeyboardInterrupt

    return stop
