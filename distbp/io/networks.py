"""What the readers of Bayesian networks share: a scanner, and assembly with errors by line."""

import contextlib
import logging
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from distbp.errors import InputError
from distbp.io.files import PathLike, read_text
from distbp.io.tables import MAX_ENTRIES
from distbp.model.bayesian import ROUNDING, BayesianNetwork
from distbp.model.graph import MAX_ARITY

log = logging.getLogger(__name__)

_WORD = r'"([^"\n]*)"|([^\s,;|"(){}\[\]]+)'


def words(text: str) -> list[str]:
    """Names, quoted or bare, between spaces or commas."""
    if '"' not in text:
        return text.replace(",", " ").split()
    return [quoted or bare for quoted, bare in re.findall(_WORD, text)]


class Scanner:
    """A file without its comments, read by patterns that ignore case and leading space."""

    def __init__(self, path: PathLike, comment: str) -> None:
        def blank(found: re.Match[str]) -> str:
            return found[0] if found[0][0] == '"' else " " + "\n" * found[0].count("\n")

        self.path, self.at, self.start, self.text = path, 0, 0, read_text(path)
        if any(mark in self.text for mark in "/%#"):
            self.text = re.sub(rf'"(?:[^"\\\n]|\\.)*+"|{comment}', blank, self.text)
        self._counted = (0, 1)

    def accept(self, pattern: str) -> re.Match[str] | None:
        found = re.compile(rf"\s*+(?:{pattern})", re.IGNORECASE).match(self.text, self.at)
        if found:
            self.start, self.at = found.end() - len(found[0].lstrip()), found.end()
        return found

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        if found := self.accept(pattern):
            return found
        seen = self.accept(r"\S{1,30}")
        reason = (
            f"expected {what}, found {seen[0].strip()!r}"
            if seen
            else f"the file ends before {what}"
        )
        raise InputError(f"{self.path}:{self.line}: {reason}")

    @property
    def line(self) -> int:
        """Of what was read last."""
        position, line = self._counted
        self._counted = (self.start, line + self.text.count("\n", position, self.start))
        return self._counted[1]


class Builder:
    """Takes variables, then tables, in the order of the file."""

    def __init__(self, path: PathLike) -> None:
        self.path, self.network = path, BayesianNetwork()
        self._ids: dict[str, int] = {}
        self._states: list[Sequence[str]] = []
        self._lines: list[int] = []
        self._counted: list[str] = []
        self._entries = 0

    @contextlib.contextmanager
    def at(self, line: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.path}:{line}: {error}") from None

    def declare(self, name: str, states: Sequence[str], line: int) -> None:
        with self.at(line):
            if name in self._ids:
                raise InputError(f"two variables are named {name!r}")
            if not states or len(set(states)) < len(states):
                raise InputError(f"{name} needs states, all different; found {list(states)}")
        self._ids[name] = len(self._states)
        self._states.append(states)
        self._lines.append(line)

    def family(self, child: str, parents: Sequence[str]) -> tuple[list[int], list[Sequence[str]]]:
        """The ids and the states of the parents and the child. Call it under `at`."""
        if not self.network.num_variables and self._ids:
            self.network.add_variables(len(self._ids), names=list(self._ids), labels=self._states)
        ids = [index(name, self._ids, "declared variable") for name in (*parents, child)]
        states = [self._states[variable] for variable in ids]
        self._entries += math.prod(map(len, states))
        if self._entries > MAX_ENTRIES or len(ids) > MAX_ARITY:
            raise InputError(
                f"with the table of {child}, the network passes {MAX_ENTRIES:,} entries"
            )
        return ids, states

    def define(self, ids: list[int], values: np.ndarray) -> None:
        """The child changes fastest in `values`. Rows of counts become probabilities."""
        title, shape = self.network.title(ids[-1]), [len(self._states[v]) for v in ids]
        if values.size != math.prod(shape):
            raise InputError(
                f"the table of {title} needs {math.prod(shape)} numbers; found {values.size}"
            )
        table = values.reshape(shape)
        sums = table.sum(axis=-1, keepdims=True)
        if not sums.all():
            raise InputError(f"a row of the table of {title} is all zero")
        if np.abs(sums - 1).max() > ROUNDING:
            self._counted.append(title)
        self.network.set_table(ids[-1], table / sums, ids[:-1])

    def finish(self) -> BayesianNetwork:
        if not self._ids:
            raise InputError(f"{self.path}:1: the file declares no variables")
        if len(self.network.groups) < len(self._ids):
            defined = {int(group.scopes[0, -1]) for group in self.network.groups}
            name, variable = next(item for item in self._ids.items() if item[1] not in defined)
            raise InputError(f"{self.path}:{self._lines[variable]}: {name} has no table")
        if self._counted:
            listed = ", ".join(self._counted[:5]) + ", ..." * (len(self._counted) > 5)
            log.warning(
                "%s: normalised the rows of %d tables that did not sum to one: %s",
                self.path,
                len(self._counted),
                listed,
            )
        return self.network


def index(name: str, known: dict[str, int], what: str) -> int:
    """By exact name, else by the one name that differs only in letter case."""
    if name in known:
        return known[name]
    alike = [number for other, number in known.items() if other.casefold() == name.casefold()]
    if len(alike) != 1:
        raise InputError(f"{name[:60]!r} is not a {what}")
    return alike[0]


def numbers(text: str, expected: int) -> np.ndarray:
    """Probabilities or counts between spaces, commas or brackets."""
    tokens = text.replace(",", " ").replace("(", " ").replace(")", " ").split()
    try:
        values = np.array(tokens, float)
    except ValueError as error:
        raise InputError(f"expected numbers: {str(error)[:90]}") from None
    if len(values) > expected and "." not in text and re.search(r"\d,\d", text):
        raise InputError("these numbers may have decimal commas; write them with points")
    if not (valid := (values >= 0) & (values < 1e300)).all():
        raise InputError(
            f"a probability must be finite and not negative; found {values[~valid][0]}"
        )
    return values
