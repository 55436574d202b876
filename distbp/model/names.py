"""Matching a name that someone typed, in a file or on the command line, with those of a model."""

import collections
import re
import unicodedata
from collections.abc import Iterable

from distbp.errors import InputError

NUMBER = re.compile(r"[+-]?(\d{1,15}(\.\d+|,\d\d?|,\d{4,})?|0,\d+)")  # 1,000 is ambiguous


def folded(name: str) -> str:
    """Return a name without its case, Unicode form, spacing, quotes and way to write a number."""
    text = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).strip('"')
    return f"{float(text.replace(',', '.')):.15g}" if NUMBER.fullmatch(text) else text


class Names(dict[str, int]):
    """Positions by exact name, else by the only name that has the same folded form.

    `names[text]` raises InputError, "... is not a {what}". Names may be added at any time.
    """

    def __init__(self, what: str, names: Iterable[str] = ()) -> None:
        super().__init__((name, number) for number, name in enumerate(names))
        self._what, self._indexed = what, 0
        self._alike: dict[str, list[int]] = {}

    def find(self, text: str) -> int | None:
        """Return the position that `text` stands for, or None if there is none or several."""
        for exact in (text, text.strip()):
            if exact in self:
                return self[exact]
        if self._indexed != len(self):
            self._alike, self._indexed = collections.defaultdict(list), len(self)
            for name, number in self.items():
                self._alike[folded(name)].append(number)
        alike = self._alike.get(folded(text), ())
        return alike[0] if len(alike) == 1 else None

    def __missing__(self, text: str) -> int:
        if (number := self.find(text)) is None:
            raise InputError(f"{text[:60]!r} is not a {self._what}")
        return number
