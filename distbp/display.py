"""Results in a terminal and in a notebook. Users' text stays text in both."""

import html
import re
from collections.abc import Iterable, Sequence

import numpy as np

Rows = Sequence[Sequence[str]]  # a heading first
_SHOWN = 10  # rows or numbers


def plain(text: str) -> str:
    """Return `text` with the control characters of a terminal spelled out."""
    return re.sub("[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """Return the lines of a table, with each column as wide as its widest cell."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def numbers(values: np.ndarray) -> str:
    """Return the first few numbers on one line."""
    flat = np.ravel(values)
    return "  ".join([f"{value:.6g}" for value in flat[:_SHOWN]] + ["..."] * (len(flat) > _SHOWN))


class Tabular:
    """`repr` is one line. Printed, or in a notebook, the first rows follow it."""

    def rows(self, count: int) -> Rows:
        """Return a heading and up to `count` rows, as cells of text."""
        raise NotImplementedError

    def _first_rows(self) -> Rows:
        rows = self.rows(_SHOWN + 1)
        return rows if len(rows) <= _SHOWN + 1 else [*rows[:-1], ["..."] * len(rows[0])]

    def __str__(self) -> str:
        return "\n".join([repr(self), *aligned(self._first_rows())])

    def _repr_html_(self) -> str:
        def line(row: Sequence[str], tag: str) -> str:
            cells = (f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>' for text in row)
            return f"<tr>{''.join(cells)}</tr>"

        heading, *rows = self._first_rows()
        body = line(heading, "th") + "".join(line(row, "td") for row in rows)
        return f"<p><code>{html.escape(repr(self))}</code></p><table>{body}</table>"
