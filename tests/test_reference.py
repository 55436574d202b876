"""Every public name is documented and typed, since the API reference is made from the source."""

import functools
import importlib
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import distbp

ROOT = Path(__file__).parents[1]
PACKAGES = [
    "distbp",
    *(f"distbp.{name}" for name in dir(distbp) if inspect.ismodule(getattr(distbp, name))),
    "partitioner",
]


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] in ("distbp", "partitioner")


def public_names(module):
    """Yield (name, thing, its class or None) for what a module offers, and for the members."""
    defined = [name for name, thing in vars(module).items() if inspect.getmodule(thing) is module]
    for name in getattr(module, "__all__", [name for name in defined if name[0] != "_"]):
        yield name, (thing := getattr(module, name)), None
        for member in dir(thing) if inspect.isclass(thing) else ():
            found = getattr(thing, member, None)
            found = getattr(found, "fget", found)
            found = found.func if isinstance(found, functools.cached_property) else found
            if member[0] != "_" and inspect.isroutine(found) and is_ours(found):
                yield f"{name}.{member}", found, thing


def docstring(thing):
    """Return it, but not one that a dataclass or a tuple has made up or a class has inherited."""
    if not inspect.isclass(thing):
        return inspect.getdoc(thing) or ""
    text = vars(thing).get("__doc__") or ""
    if not text or text.startswith(f"{thing.__name__}("):
        return ""
    return text + (thing.__init__.__doc__ or "" if is_ours(thing.__init__) else "")


def with_references(thing, scopes):
    """Return the docstring, and those of the functions and classes that it names in backticks."""
    texts = [docstring(thing)]
    for path in re.findall(r"`(?:distbp\.)?([\w.]+)`", texts[0]):
        for scope in scopes:
            found = functools.reduce(lambda x, name: getattr(x, name, None), path.split("."), scope)
            texts += [docstring(found)] if callable(found) and is_ours(found) else []
    return "\n".join(texts)


def faults(module):
    for name, thing, owner in public_names(module):
        if not docstring(thing):
            yield f"{name} has no docstring"
            continue
        if inspect.ismodule(thing) or not callable(thing):
            continue
        if inspect.isclass(thing) and issubclass(thing, Exception) and not is_ours(thing.__init__):
            continue
        text = with_references(thing, (owner, inspect.getmodule(thing), module, distbp))
        protocol = typing.Protocol in getattr(thing, "__bases__", ())
        for key, given in () if protocol else inspect.signature(thing).parameters.items():
            if not (key[0] == "_" or key in ("self", "cls") or re.search(rf"\b{key}\b", text)):
                yield f"{name} does not describe {key}"
            if given.kind is given.VAR_KEYWORD and given.annotation in (typing.Any, "Any"):
                yield f"{name} has untyped **{key}"


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_is_documented_and_its_options_are_typed(package):
    top, *rest = package.split(".")
    found = list(faults(functools.reduce(getattr, rest, importlib.import_module(top))))
    assert not found, "\n".join(found)


def test_the_check_finds_each_kind_of_fault():
    module = type(distbp)("distbp.sample")
    module.__all__ = ["Sample"]
    source = '''
from typing import Any
class Sample:
    """Holds `size` things."""
    def __init__(self, size, colour): ...
    @property
    def bare(self): ...
    def first(self, count, **options: Any):
        """Take `count` things, with `options`."""
    def second(self, count):
        """Do what `first` does."""
'''
    exec(source, vars(module))
    assert list(faults(module)) == [
        "Sample does not describe colour",
        "Sample.bare has no docstring",
        "Sample.first has untyped **options",
    ]


@pytest.mark.slow
def test_the_reference_builds_without_a_warning(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/reference", tmp_path], check=True)
    for package in PACKAGES:
        assert (tmp_path / f"{package.replace('.', '/')}.html").exists()
    assert 'id="marginals"' in (tmp_path / "distbp.html").read_text()
    assert 'id="grid"' in (tmp_path / "distbp/generate.html").read_text()


USER = """import distbp
graph = distbp.generate.grid((3, 3))
reveal_type(distbp.marginals(graph, tolerance=1e-3).beliefs)
distbp.marginals(graph, tolerence=1e-3)
distbp.marginals(graph, shards="two")
distbp.store.partition(graph, 2, "store", sead=1)
"""


@pytest.mark.slow
def test_a_type_checker_sees_the_options_and_the_results(tmp_path):
    (tmp_path / "user.py").write_text(USER)
    words = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    printed = subprocess.run(words, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.search(r'user.py:3: note: Revealed type is "distbp\.\S*Beliefs"', printed)
    assert set(re.findall(r"user.py:(\d+): error", printed)) == {"4", "5", "6"}
