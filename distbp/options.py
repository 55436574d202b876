"""The options of a solve, the same in every function and command."""

import dataclasses
import difflib
import itertools
import math
import numbers
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

from distbp.errors import InputError
from distbp.runtime.worker import Progress

METHODS = ("auto", "exact", "loopy", "trws")
SCHEDULES = ("sweep", "synchronous", "priority")
MAX_SHARDS = 4096


def choose(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def settled(history: Sequence[float], tolerance: float) -> bool:
    """Whether a climb is over. One small step shows little: on a plateau the next ones grow."""
    gains = [abs(after - before) for before, after in itertools.pairwise(history[-4:])]
    size = abs(history[-1])
    if gains and gains[-1] <= min(tolerance, 1e-14) * size:
        return True
    return len(gains) == 3 and gains[2] <= gains[1] <= gains[0] <= tolerance * size


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    method: str = "auto"
    schedule: str = "sweep"
    tolerance: float = 1e-5  # on the residual
    damping: float | None = None  # None: start without, and raise it if the run oscillates
    max_iterations: int = 10_000  # sweeps' worth of message updates
    time_limit: float | None = None  # seconds of message passing
    deterministic: bool = False
    memory_limit: float = 2e9  # bytes, for exact inference
    shards: int | None = None  # None: threads in this process; otherwise Ray actors
    workers: int | None = None  # the most threads or actors; None: one a core
    address: str | None = None  # of a Ray cluster
    placement_timeout: float = 300.0  # seconds to wait for room on the cluster
    checkpoint: Any = None  # a folder to save the run in now and then, and to resume from
    checkpoint_interval: float = 30.0  # seconds, or more if saving would cost over 3% of them
    seed: int = 0  # for METIS
    progress: Callable[[Progress], None] | None = None

    def __post_init__(self) -> None:
        choose("method", self.method, METHODS)
        choose("schedule", self.schedule, SCHEDULES)
        self._check("tolerance", float, lambda x: 0 < x < math.inf, "a positive number")
        self._check("damping", float, lambda x: 0 <= x < 1, "at least 0 and below 1")
        self._check("max_iterations", int, lambda n: n > 0, "a positive integer")
        self._check("time_limit", float, lambda x: x > 0, "a positive number of seconds")
        self._check("memory_limit", float, lambda x: x > 0, "a positive number of bytes")
        self._check("shards", int, lambda n: 0 < n <= MAX_SHARDS, f"from 1 to {MAX_SHARDS}")
        self._check("workers", int, lambda n: n > 0, "a positive integer")
        self._check("placement_timeout", float, lambda x: x > 0, "a positive number of seconds")
        self._check("checkpoint_interval", float, lambda x: x > 0, "a positive number of seconds")
        self._check("seed", int, lambda n: 0 <= n < 2**31, "an integer from 0 to 2^31 - 1")
        if self.address is not None and self.shards is None:
            raise InputError("an address needs shards: without them the solve runs in this process")

    @classmethod
    def of(cls, given: Mapping[str, Any], what: str, takes: Collection[str]) -> Self:
        """Check the options of a call that honours only those in `takes`.

        Any other is refused unless it has its default value. `what` names the call in messages.
        """
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in known]:
            close = difflib.get_close_matches(unknown[0], list(takes), 1)
            hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(sorted(takes))}"
            raise InputError(f"{what} has no option {unknown[0]}; {hint}")
        options = cls(**given)
        options.require(what, takes)
        return options

    def require(self, what: str, takes: Collection[str]) -> None:
        """Raise `InputError` if an option outside `takes` differs from its default."""
        changed = [name for name, value in vars(self).items() if value != getattr(Options, name)]
        if refused := [name for name in changed if name not in takes]:
            raise InputError(f"{what} cannot honour {' or '.join(refused)}; leave that out")

    @property
    def placement(self) -> tuple[bool, int | None, str | None, float]:
        """The last arguments of `launch.start`."""
        return self.shards is not None, self.workers, self.address, self.placement_timeout

    @property
    def clique_threads(self) -> int | None:
        """How a large clique is divided among threads shows in the last bits."""
        return 1 if self.deterministic else self.workers

    def ending(self, residual: float, iterations: float, deadline: float) -> str | None:
        """Why a run ends here, if it does. The deadline is on the monotonic clock."""
        if residual <= self.tolerance:
            return "converged"
        if iterations >= self.max_iterations:
            return "iteration limit"
        return "time limit" if time.monotonic() > deadline else None

    def _check(self, name: str, kind: type, valid: Callable[[Any], bool], rule: str) -> None:
        value = getattr(self, name)
        if value is getattr(Options, name):
            return
        if not (
            isinstance(value, numbers.Integral if kind is int else numbers.Real) and valid(value)
        ):
            raise InputError(f"{name} must be {rule}; got {value!r}")
        object.__setattr__(self, name, kind(value))
