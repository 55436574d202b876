"""Columns and tables of pandas that are used side by side, row for row."""

from typing import Any

from distbp.errors import InputError


def require_same_index(first: Any, second: Any, what: str) -> None:
    """Refuse two objects of pandas that have the same labels in different orders."""
    if not (hasattr(first, "isna") and hasattr(second, "isna")):
        return
    a, b = getattr(first, "index", None), getattr(second, "index", None)
    if a is not None and b is not None and not a.equals(b) and a.symmetric_difference(b).empty:
        raise InputError(
            f"{what} have the same index in different orders; reindex one by the other"
        )
