"""The methods by name, and the choice among them."""

from collections.abc import Iterator, Mapping
from typing import Any

from distbp.errors import InputError
from distbp.methods.base import Method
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


def candidates(methods: list[Method], run: Run) -> Iterator[Method]:
    """Yield the methods that apply and fit the limits, in order; if none fits, the last one."""
    options, task, obstacle = run.options, methods[0].source.query.task, None
    able = [method for method in methods if task in method.tasks]
    if not able:
        raise InputError(f"the method {options.method} does not answer the task {task}; use auto")
    for method in able:
        if obstacle := method.obstacle():
            continue
        with run.phase("order"):
            cost = method.cost()
        # Methods that take no memory limit need no more than the model itself does.
        fits = cost.memory <= options.memory_limit or "memory_limit" not in method.takes
        if method is able[-1] or (fits and cost.seconds <= (options.time_limit or cost.seconds)):
            # A limit that ruled out an earlier method has been honoured.
            takes = ["method", "memory_limit", *RunOptions.__annotations__, *method.takes]
            if not isinstance(method, Exact):
                options.require(f"the method {method.name}, which this model needs,", takes)
            yield method
        with run.phase("order"):
            method.solve_parts()
    raise InputError(f"the method {options.method} {obstacle}; use auto")
