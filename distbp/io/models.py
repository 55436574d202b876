"""Model files, told apart by their names."""

import importlib
from types import ModuleType

from distbp.errors import InputError
from distbp.io.files import PathLike, check_output, ending
from distbp.model.graph import FactorGraph

_FORMATS = {".uai": "uai", ".LG": "uai", ".bif": "bif", ".fg": "libdai", ".net": "hugin"}
_FORMATS |= dict.fromkeys((".xml", ".xmlbif", ".bifxml"), "xmlbif")
WRITTEN = (".uai", ".LG", ".bif", ".fg")


def read(path: PathLike) -> FactorGraph:
    """Read a model in the format that the file's ending names. It may be gzipped."""
    return _format(path).read(path)


def write(graph: FactorGraph, path: PathLike) -> None:
    """Write a model in the format that the file's ending names."""
    check_output(path, WRITTEN)
    _format(path).write(graph, path)


def _format(path: PathLike) -> ModuleType:
    for known, module in _FORMATS.items():
        if known.lower() == ending(path):
            return importlib.import_module(f"distbp.io.{module}")
    raise InputError(f"{path}: a model's name must end in one of {', '.join(_FORMATS)}")
