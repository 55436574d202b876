"""Where other projects' internals may be used, and what happens when Ray's have changed."""

import ast
import os
import pkgutil
import re
import subprocess
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import ray

import distbp
from distbp.runtime.ray import cluster, environment, internals

ROOT = Path(__file__).parents[2]


def dotted_names(path):
    """Yield what a module imports, its chains of attributes, and strings that could be either."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.alias):
            yield node.name
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"llvmlite\b|numba\.(core|np|cpython|misc|parfors|_)", "distbp/jit.py"),
        (r"ray(\.\w+)*\.(_[a-z]|internal\b)", "distbp/runtime/ray/internals.py"),
        (r"distbp\.runtime\.ray\.internals\b", "distbp/runtime/ray/embedded.py"),
    ],
)
def test_internals_are_used_in_one_file(pattern, home):
    files = [*ROOT.glob("distbp/**/*.py"), *ROOT.glob("partitioner/**/*.py")]
    suspects = [path for path in files if re.search(r"\b(numba|llvmlite|ray)\b", path.read_text())]
    users = [path for path in suspects if any(re.match(pattern, n) for n in dotted_names(path))]
    assert users == [ROOT / home]


@pytest.fixture
def nothing_starts(monkeypatch):
    """No connection exists, and neither Ray nor any other process can be started."""
    monkeypatch.setattr(cluster, "_current", None)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(subprocess, "Popen", mock.Mock(side_effect=AssertionError))


def refusal():
    with pytest.raises(distbp.ClusterError, match="cannot be kept private") as caught:
        cluster.connect(None)
    assert internals.TESTED in str(caught.value) and "address" in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", internals.REQUIRED)
def test_a_missing_internal_refuses_the_embedded_ray(name, monkeypatch, nothing_starts):
    internals.check()
    owner, _, attribute = name.rpartition(".")
    if owner.startswith("ray._raylet."):  # a compiled class cannot lose a method
        kept = [n for n in dir(pkgutil.resolve_name(owner)) if n != attribute]
        monkeypatch.setattr(owner, mock.Mock(spec=kept))
    else:
        monkeypatch.delattr(name)
    assert name in refusal()


@pytest.mark.parametrize("name", [name for name, user in internals.REQUIRED.items() if user])
def test_so_does_one_that_ray_no_longer_uses(name, monkeypatch, nothing_starts):
    monkeypatch.setattr(internals.REQUIRED[name], lambda: None)
    assert name in refusal()


def test_a_users_cluster_is_joined_with_nothing_patched(monkeypatch, nothing_starts):
    def state():
        names = [name for name in internals.REQUIRED if "_raylet" not in name]
        return dict(os.environ), [pkgutil.resolve_name(n) for n in (*names, *internals._OPTIONAL)]

    seen = []
    monkeypatch.setattr(ray, "init", lambda address, **_: seen.append((address, state())))
    monkeypatch.setattr(internals, "check", mock.Mock(side_effect=AssertionError))
    assert cluster.connect("127.0.0.1:1").embedded is None
    assert seen == [("127.0.0.1:1", state())]


def test_the_tested_range_is_the_required_one():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"ray{internals.TESTED}" in project["dependencies"]


def test_settings_are_undone_and_other_changes_stay(monkeypatch):
    monkeypatch.setenv("DISTBP_OLD", "1")
    with environment(DISTBP_OLD="2", DISTBP_NEW="2"):
        assert os.environ["DISTBP_OLD"] == os.environ["DISTBP_NEW"] == "2"
        monkeypatch.setenv("DISTBP_OTHER", "3")
    assert [os.getenv(f"DISTBP_{name}") for name in ("OLD", "NEW", "OTHER")] == ["1", None, "3"]
