"""The methods by name, and the choice among them."""

import math
from collections.abc import Mapping
from typing import Any

from distbp.errors import InputError, MemoryLimitError, TimeLimitError
from distbp.methods.base import Method, ShardedMethod
from distbp.methods.exact.method import Exact
from distbp.methods.loopy.method import Loopy
from distbp.methods.trws.method import Trws
from distbp.options import Options, RunOptions, choose
from distbp.runtime.run import Run

# From the most to the least accurate: auto takes the first that applies and fits the limits.
METHODS: list[type[Method]] = [Exact, Trws, Loopy]


def names() -> list[str]:
    """Return the values of the option `method`."""
    return ["auto", *(method.name for method in METHODS)]


def checked(given: Mapping[str, Any]) -> tuple[Options, list[type[Method]]]:
    """Return the options, and the methods that they allow."""
    choose("method", name := given.get("method", "auto"), names())
    allowed = [method for method in METHODS if name in ("auto", method.name)]
    takes = {"method", *RunOptions.__annotations__, *(o for m in allowed for o in m.takes)}
    return Options.of(given, f"the method {name}", takes), allowed


def solve(methods: list[Method], run: Run) -> Any:
    """Answer with the first method that applies and fits the limits, or that no later one beats."""
    options, task, obstacle = run.options, methods[0].source.query.task, None
    able = [method for method in methods if task in method.tasks]
    if not able:
        raise InputError(f"the method {options.method} does not answer the task {task}; use auto")
    for rank, method in enumerate(able):
        if obstacle := method.obstacle():
            continue
        with run.phase("order"):
            fits = _fits(method, able[rank + 1 :], options)
        if fits:
            try:
                return _solve_with(method, methods, run)
            except (MemoryLimitError, TimeLimitError) as error:
                # An estimate can be too low. Then auto goes on, unless a rerun can resume.
                resumable = isinstance(error, TimeLimitError) and options.checkpoint is not None
                if resumable or method is able[-1]:
                    raise
        with run.phase("order"):
            method.solve_parts()
    raise InputError(f"the method {options.method} {obstacle}; use auto")


def _solve_with(method: Method, methods: list[Method], run: Run) -> Any:
    # An exact answer makes the options of approximations moot; a memory limit has served.
    if isinstance(method, ShardedMethod):
        takes = ["method", "memory_limit", *RunOptions.__annotations__, *method.takes]
        run.options.require(f"the method {method.name}, which auto chose,", takes)
        for other in set(methods) - {method}:  # a source is divided for one method at a time
            other.close()
    try:
        return method.solve(run)
    except BaseException:
        method.close(healthy=False)
        raise


def _fits(method: Method, later: list[Method], options: Options) -> bool:
    # A method that takes no memory limit needs little more than the model itself does.
    limited = "memory_limit" in method.takes
    if not (limited or options.time_limit):
        return True
    seconds, memory = method.cost()
    if limited and later and (memory > options.memory_limit or seconds == math.inf):
        return False
    in_time = options.time_limit is None or seconds <= options.time_limit
    return in_time or all(seconds <= other.cost().seconds for other in later)
