"""The orders in which programs write the tables of a UAI file, and how to tell them apart.

Each reads as the standard does once its scopes are put in order, slowest variable first:

=========  =========================================  ==========================================
dialect    BAYES                                      MARKOV
=========  =========================================  ==========================================
standard   the scope                                  the scope
pgmpy      the scope reversed                         the scope
pyagrum    the parents reversed, then the child       the list in the table's comment, reversed
=========  =========================================  ==========================================
"""

import dataclasses
import logging
import re

import numpy as np

from distbp.io.tokens import Tokens
from distbp.jit import kernel

log = logging.getLogger(__name__)

DIALECTS = ("standard", "pgmpy", "pyagrum")
PYAGRUM_MARKOV = r"#\W*nbr\W+nodes"
NEEDS_TEXT = rf"(?i)bayes|{PYAGRUM_MARKOV}"  # the start of a file whose comments and spaces count
_PGMPY_TOLERANCE = 0.01 + 1e-9  # pgmpy takes rows whose sum is this near to one
_SIX_DIGITS = 1e-5  # rows printed with six digits miss a sum of one by less


@dataclasses.dataclass(frozen=True)
class Listing:
    """The parts of a UAI file. `numbers[i]` is token i + 1."""

    tokens: Tokens
    numbers: np.ndarray
    states: np.ndarray  # (variables,)
    scope_starts: np.ndarray  # (factors + 1,) into `variables`
    variables: np.ndarray
    table_starts: np.ndarray  # (factors,) into `numbers`

    @property
    def bayes(self) -> bool:
        return self.tokens[0].upper() == "BAYES"

    @property
    def table_sizes(self) -> np.ndarray:
        return self.numbers[self.table_starts - 1].astype(np.int64)


def slowest_first(file: Listing, dialect: str) -> np.ndarray:
    """`file.variables`, with each scope in the order of its table's axes."""
    if dialect == "standard" or (dialect == "pgmpy" and not file.bayes):
        return file.variables
    arities, places = np.diff(file.scope_starts), np.arange(len(file.variables))
    firsts, lasts = (
        file.scope_starts[:-1].repeat(arities),
        file.scope_starts[1:].repeat(arities) - 1,
    )
    if file.bayes and dialect == "pyagrum":
        return file.variables[np.where(places == lasts, places, firsts + lasts - 1 - places)]
    return (file.variables if file.bayes else _commented(file, firsts))[firsts + lasts - places]


def detect(file: Listing) -> str:
    """The dialect that the file shows. Refuses one that could be either of two models."""
    if not file.bayes:
        marked = re.search(PYAGRUM_MARKOV, file.tokens.heading, re.IGNORECASE)
        dialect, certain = "pyagrum" if marked else "standard", True
    elif not _has_a_table_for_each_variable(file):
        return "standard"
    else:
        dialect, certain = _by_comments(file) or _by_row_sums(file) or ("standard", True)
    if dialect == "standard" or (file.bayes and _same_model(file, dialect)):
        return "standard"
    if not certain:
        raise file.tokens.error(
            0,
            f"the tables may be in UAI's order or in the one that {dialect} writes, and the two "
            f"give different models; say which with --dialect standard or --dialect {dialect} "
            "(dialect= in Python)",
        )
    log.info("%s: reading the tables in the order that %s writes", file.tokens.path, dialect)
    return dialect


def _commented(file: Listing, scopes: np.ndarray) -> np.ndarray:
    """pyAgrum lists a scope in any order, and the table's axes in a comment: `12 # {2, 1, 3}`."""
    found = re.findall(rb"\d[ \t,;]*#[ \t,;]*\{([\d,;\s]*)\}", file.tokens.text)
    listed = np.array(re.findall(rb"\d{1,18}", b" ".join(found)), "S18").astype(np.int64)
    if len(listed) != len(scopes) or not np.array_equal(
        listed[np.lexsort((listed, scopes))], file.variables[np.lexsort((file.variables, scopes))]
    ):
        raise file.tokens.error(
            0,
            "pyAgrum gives the order of each table only in a comment such as '# {2, 1, 3}', and "
            "these are missing or changed; for tables in UAI's order, give --dialect standard",
        )
    return listed


def _has_a_table_for_each_variable(file: Listing) -> bool:
    count = len(file.states)
    if not count or len(file.table_starts) != count or not np.diff(file.scope_starts).all():
        return False
    return bool(np.bincount(file.variables[file.scope_starts[1:] - 1], minlength=count).all())


def _by_comments(file: Listing) -> tuple[str, bool] | None:
    """pyAgrum's rows sum to one in UAI's order too, so only the text can show it.

    It puts the child's name in a comment after each scope, then two empty lines, then each row
    on an indented line. A file with only some of this is in doubt.
    """
    text, count = file.tokens.text, len(file.states)
    scopes_end, table = file.tokens.lines(file.table_starts[0] - np.array([1, 0])).tolist()
    indented = table - scopes_end == 3 and re.match(rb"  \d", text.split(b"\n", table)[-1])
    comments = re.findall(rb"\d([ \t,;]*+#.*)", text) if b"#" in text else []
    spaced = len({comment for comment in comments if comment.startswith(b"   # ")}) >= count
    if indented and spaced:
        return "pyagrum", True
    # People comment the header too, or write P(c | a, b), or the same words on every line.
    named = spaced or len(set(comments)) == len(comments) == count
    if not (indented or (named and not re.search(rb"[|(]", b"".join(comments)))):
        return None
    children = file.states[file.variables[file.scope_starts[1:] - 1]]
    on_first_line = np.diff(file.tokens.line_starts)[file.tokens.lines(file.table_starts + 1) - 1]
    return ("pyagrum", False) if (on_first_line == children).all() else None


def _by_row_sums(file: Listing) -> tuple[str, bool] | None:
    """Whether the tables are conditional distributions if the child changes slowest.

    Absorbed evidence lowers a table's total, so such a table fits neither order.
    """
    children = file.states[file.variables[file.scope_starts[1:] - 1]]
    fastest, slowest = _row_errors(file.numbers, file.table_starts, children)
    if slowest > 4 * fastest + _SIX_DIGITS:  # rounding alone gives errors of one size in both
        return None
    if slowest > _PGMPY_TOLERANCE and slowest > _rounding(file.numbers, children.max()):
        return None
    laid_out = _laid_out_by_pgmpy(file)
    if fastest > 4 * slowest + _SIX_DIGITS:
        return "pgmpy", laid_out
    return ("pgmpy", False) if laid_out else None


def _rounding(numbers: np.ndarray, states: int) -> float:
    """The most by which a row can miss a sum of one, if the file has only one to three decimals."""
    for decimals in (1, 2, 3):
        if (numbers.round(decimals) == numbers).all():
            return min((states - 1) // 2 * 10.0**-decimals, 0.3) + 1e-9
    return 0.0


def _laid_out_by_pgmpy(file: Listing) -> bool:
    """Variables sorted by their number of states as text; counts and tables on alternate lines."""
    counts, starts = file.states.astype(str), file.table_starts
    heads, firsts, lasts = map(file.tokens.lines, (starts, starts + 1, starts + file.table_sizes))
    steps = np.diff(np.column_stack((heads, firsts)).ravel())
    even = (firsts == lasts).all() and (steps == steps[0]).all() and steps[0] > 0
    return bool(even and (counts[:-1] <= counts[1:]).all())


def _same_model(file: Listing, dialect: str) -> bool:
    orders, state = (file.variables, slowest_first(file, dialect)), np.zeros_like(file.states)
    return _same_tables(
        file.numbers, file.table_starts, file.scope_starts, file.states, *orders, state
    )


@kernel
def _row_errors(
    numbers: np.ndarray, table_starts: np.ndarray, children: np.ndarray
) -> tuple[float, float]:
    """The largest |sum of a row - 1| if the child changes fastest, and if it changes slowest."""
    fastest, slowest = 0.0, 0.0
    for factor in range(len(table_starts)):
        start, states = table_starts[factor], children[factor]
        rows = int(numbers[start - 1]) // states
        for row in range(rows if rows > 1 else 0):  # one row is the same in both
            along, across = 0.0, 0.0
            for state in range(states):
                along += numbers[start + row * states + state]
                across += numbers[start + state * rows + row]
            fastest, slowest = max(fastest, abs(along - 1)), max(slowest, abs(across - 1))
    return fastest, slowest


@kernel
def _same_tables(
    numbers: np.ndarray,
    table_starts: np.ndarray,
    scope_starts: np.ndarray,
    states: np.ndarray,
    one: np.ndarray,
    other: np.ndarray,
    state: np.ndarray,
) -> bool:
    """Whether two orders of the scopes give the same model. `state` is scratch."""
    for factor in range(len(table_starts)):
        start, first, end = table_starts[factor], scope_starts[factor], scope_starts[factor + 1]
        for entry in range(int(numbers[start - 1])):
            rest, twin = entry, 0
            for member in range(end - 1, first - 1, -1):
                state[one[member]] = rest % states[one[member]]
                rest //= states[one[member]]
            for member in range(first, end):
                twin = twin * states[other[member]] + state[other[member]]
            if abs(numbers[start + entry] - numbers[start + twin]) > 1e-12 * numbers[start + entry]:
                return False
    return True
