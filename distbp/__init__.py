"""Inference on factor graphs by sharded belief propagation.

The public names are listed in `__init__.pyi`, where type checkers find them too. Each loads on
first use, so importing the package costs next to nothing.
"""

import importlib
import re
from pathlib import Path
from typing import Any

_STUB = Path(__file__).with_suffix(".pyi").read_text()
_HOMES = {name: home for home, name in re.findall(r"from (\S+) import (\w+)", _STUB)}
__all__ = sorted(name for name, home in _HOMES.items() if home != "distbp")


def __getattr__(name: str) -> Any:
    if (home := _HOMES.get(name)) is None:
        raise AttributeError(f"module 'distbp' has no attribute {name!r}")
    if home in ("distbp", "distbp.model"):  # the name is that of a module
        return globals().setdefault(name, importlib.import_module(f"{home}.{name}"))
    return globals().setdefault(name, getattr(importlib.import_module(home), name))


def __dir__() -> list[str]:
    return sorted(_HOMES)
