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

import logging
import re

import numpy as np

from distbp.io.tables import Listing
from distbp.io.tokens import Tokens
from distbp.jit import kernel

log = logging.getLogger(__name__)

DIALECTS = ("standard", "pgmpy", "pyagrum")
PYAGRUM_MARKOV = r"#\W*nbr\W+nodes"
NEEDS_TEXT = rf"(?i)bayes|{PYAGRUM_MARKOV}"  # the start of a file whose comments and spaces count
_PGMPY_TOLERANCE = 0.01 + 1e-9  # pgmpy takes rows whose sum is this near to one
_SIX_DIGITS = 1e-5  # rows printed with six digits miss a sum of one by less
_CLEARLY = 4  # rounding gives errors of one size in both orders, so a small ratio shows nothing


def slowest_first(tokens: Tokens, file: Listing, dialect: str | None) -> np.ndarray:
    """Return `file.variables` with each scope in the order of its table's axes.

    `file.values[i]` is token i + 1. Without a `dialect`, the file's content decides.
    """
    bayes = tokens[0].upper() == "BAYES"
    dialect = dialect or _detect(tokens, file, bayes)
    if dialect == "standard" or (dialect == "pgmpy" and not bayes):
        return file.variables
    arities, members = np.diff(file.scope_starts), np.arange(len(file.variables))
    firsts, ends = file.scope_starts[:-1].repeat(arities), file.scope_starts[1:].repeat(arities)
    mirrored = firsts + ends - 1 - members
    if bayes and dialect == "pyagrum":  # the child stays last
        return file.variables[np.where(members == ends - 1, members, mirrored - 1)]
    return (file.variables if bayes else _commented(tokens, file, firsts))[mirrored]


def _detect(tokens: Tokens, file: Listing, bayes: bool) -> str:
    """Return the dialect that the file shows. Refuse one that could be either of two models."""
    found = None
    if not bayes and re.search(PYAGRUM_MARKOV, tokens.heading, re.IGNORECASE):
        found = "pyagrum", True
    elif bayes and _has_a_table_for_each_variable(file):
        children = file.states[file.variables[file.scope_starts[1:] - 1]]  # their state counts
        found = _by_comments(tokens, file, children) or _by_row_sums(tokens, file, children)
    if not found or (bayes and _same_model(file, found[0])):
        return "standard"
    dialect, certain = found
    if not certain:
        raise tokens.error(
            0,
            f"the tables may be in UAI's order or in the one that {dialect} writes, and the two "
            f"give different models; say which with --dialect standard or --dialect {dialect} "
            "(dialect= in Python)",
        )
    log.info("%s: reading the tables in the order that %s writes", tokens.path, dialect)
    return dialect


def _commented(tokens: Tokens, file: Listing, scopes: np.ndarray) -> np.ndarray:
    """pyAgrum lists a scope in any order, and the table's axes in a comment: `12 # {2, 1, 3}`."""
    found = re.findall(rb"\d[ \t,;]*#[ \t,;]*\{([\d,;\s]*)\}", tokens.text)
    listed = np.array(re.findall(rb"\d{1,18}", b" ".join(found)), "S18").astype(np.int64)
    if len(listed) != len(scopes) or not np.array_equal(
        listed[np.lexsort((listed, scopes))], file.variables[np.lexsort((file.variables, scopes))]
    ):
        raise tokens.error(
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


def _by_comments(tokens: Tokens, file: Listing, children: np.ndarray) -> tuple[str, bool] | None:
    """Return "pyagrum" and whether that is certain, or None.

    Its rows sum to one in UAI's order too, so only the text can show it. It puts the child's name
    in a comment after each scope, then two empty lines, then each row on an indented line.
    A file with only some of this is in doubt.
    """
    text, count = tokens.text, len(file.states)
    scopes_end, table = tokens.lines(file.table_starts[0] - np.array([1, 0])).tolist()
    indented = table - scopes_end == 3 and re.match(rb"  \d", text.split(b"\n", table)[-1])
    comments = re.findall(rb"\d([ \t,;]*+#.*)", text) if b"#" in text else []
    spaced = len({comment for comment in comments if comment.startswith(b"   # ")}) >= count
    if indented and spaced:
        return "pyagrum", True
    # People comment the header too, or write P(c | a, b), or the same words on every line.
    named = spaced or len(set(comments)) == len(comments) == count
    if not (indented or (named and not re.search(rb"[|(]", b"".join(comments)))):
        return None
    on_first_line = np.diff(tokens.line_starts)[tokens.lines(file.table_starts + 1) - 1]
    return ("pyagrum", False) if (on_first_line == children).all() else None


def _by_row_sums(tokens: Tokens, file: Listing, children: np.ndarray) -> tuple[str, bool] | None:
    """Return "pgmpy" and whether that is certain, or None.

    Its tables are conditional distributions if the child changes slowest.
    Absorbed evidence lowers a table's total, so such a table fits neither order.
    """
    fastest, slowest = _row_errors(file.values, file.table_starts, children)
    if slowest > _CLEARLY * fastest + _SIX_DIGITS:
        return None
    if slowest > _PGMPY_TOLERANCE and slowest > _rounding(file.values, children.max()):
        return None
    laid_out = _laid_out_by_pgmpy(tokens, file)
    if fastest > _CLEARLY * slowest + _SIX_DIGITS:
        return "pgmpy", laid_out
    return ("pgmpy", False) if laid_out else None


def _rounding(numbers: np.ndarray, states: int) -> float:
    """Return the most by which a row can miss a sum of one, in a file of one to three decimals.

    Each entry is off by up to half a unit of the last decimal, and their sum by whole units.
    Past 0.3 a row is not taken for a distribution, however many states it has.
    """
    for decimals in (1, 2, 3):
        if (numbers.round(decimals) == numbers).all():
            return min((states - 1) // 2 * 10.0**-decimals, 0.3) + 1e-9
    return 0.0


def _laid_out_by_pgmpy(tokens: Tokens, file: Listing) -> bool:
    """pgmpy sorts variables by their state count as text, and alternates counts and tables."""
    counts, starts = file.states.astype(str), file.table_starts
    sizes = file.values[starts - 1].astype(np.int64)
    heads, firsts, lasts = map(tokens.lines, (starts, starts + 1, starts + sizes))
    steps = np.diff(np.column_stack((heads, firsts)).ravel())
    even = (firsts == lasts).all() and (steps == steps[0]).all() and steps[0] > 0
    return bool(even and (counts[:-1] <= counts[1:]).all())


def _same_model(file: Listing, dialect: str) -> bool:
    """Return whether a network's tables mean the same, but for rounding, in UAI's order."""
    for scopes, tables in file.by_shape():
        shape, last = file.states[scopes[0]], scopes.shape[1] - 1
        axes = np.roll(np.arange(last, -1, -1), -(dialect == "pyagrum"))  # its own inverse
        other = tables.reshape(-1, *shape[axes]).transpose(0, *axes + 1)
        if not np.allclose(other.reshape(tables.shape), tables, 1e-12, 0):
            return False
    return True


@kernel
def _row_errors(
    numbers: np.ndarray, table_starts: np.ndarray, children: np.ndarray
) -> tuple[float, float]:
    """Return the largest |sum of a row - 1| with the child changing fastest, and slowest."""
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
