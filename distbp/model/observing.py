"""Observations as people type them: `NAME=STATE`."""

import difflib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from distbp.errors import InputError
from distbp.model.graph import FactorGraph
from distbp.model.names import Names, folded

_SUGGESTED = 100_000  # names that are searched for a near miss, so that a store's are not all read


class Catalogue(NamedTuple):
    """What a model calls its variables and their states."""

    variables: int
    titles: Callable[[], Iterable[tuple[int, str]]]  # with the ids; none if no variable has a name
    labels: Callable[[int], Sequence[str] | None]

    @classmethod
    def of(cls, graph: FactorGraph) -> "Catalogue":
        named = range(graph.num_variables * graph.has_names)
        return cls(graph.num_variables, lambda: enumerate(map(graph.title, named)), graph.labels)


def parse_observation(model: Catalogue, text: str) -> tuple[int, int]:
    """Return (variable, state). Numbers stand in for names and labels."""
    if "=" not in text:
        raise InputError(f"an observation must look like NAME=STATE, not {text!r}")
    # Names and labels may hold "=" themselves.
    cuts = {text[:at].strip(): at for at, letter in enumerate(text) if letter == "="}
    exact = (cuts[title] for _, title in model.titles() if title in cuts) if len(cuts) > 1 else ()
    cut = min(exact, default=text.index("="))
    name, state = text[:cut].strip(), text[cut + 1 :].strip()
    variable = _find(name, model.titles)
    if variable is None or variable >= model.variables:
        names = [title for _, title in itertools.islice(model.titles(), _SUGGESTED)]
        close = difflib.get_close_matches(name, names)
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
        raise InputError(f"the model has no variable {name!r}{hint}")
    labels = model.labels(variable) or ()
    index = _find(state, lambda: enumerate(labels))
    if index is None or 0 < len(labels) <= index:
        known = ", ".join(labels) or "numbered from 0"
        raise InputError(f"variable {name} has no state {state!r}: its states are {known}")
    return variable, index


def _find(text: str, titles: Callable[[], Iterable[tuple[int, str]]]) -> int | None:
    """Look up a title, else a number. Only titles that could match are kept: a store has many."""
    exact = next((number for number, title in titles() if title == text), None)
    if exact is not None:
        return exact
    alike, wanted, numbered = Names("title"), folded(text), text.isdecimal() and len(text) < 19
    for number, title in titles():
        if folded(title) == wanted:
            alike[title] = number
        numbered &= not title.isdecimal()  # a position would be taken for such a title
    return alike.find(text) if alike else int(text) if numbered else None
