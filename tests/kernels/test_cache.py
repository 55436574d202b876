"""A kernel cache that is damaged, or cannot be written, costs only a compilation."""

import logging
from pathlib import Path

import numba
import pytest

from distbp import jit


def triple(x):
    return 3 * x


def compilations():
    """Run the kernel as a new process would, and count how often it was compiled."""
    kernel = jit.kernel(triple)
    assert kernel(14) == 42
    return sum(kernel.stats.cache_misses.values())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: bytes(reversed(content)),
        lambda content: content.replace(b"ELF", b"ELG").replace(b"triple", b"tripla"),
    ],
)
def test_a_damaged_file_is_replaced(folder, damage):
    assert compilations() == 1
    (path,) = folder.rglob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    assert [compilations(), compilations()] == [1, 0]


def test_other_sources_are_compiled_again(folder, monkeypatch):
    assert compilations() == 1
    monkeypatch.setattr(jit, "_source_digest", lambda module: "edited")
    assert [compilations(), compilations()] == [1, 0]


def test_no_folder_can_be_made(folder, caplog):
    folder.write_text("a file in the folder's place")
    jit._warn_uncached.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert [compilations(), compilations()] == [1, 1]
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


def test_a_full_or_read_only_folder_is_still_read(folder, monkeypatch):
    def refuse(path, content):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", refuse)
        assert compilations() == 1
    assert compilations() == 1
    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert compilations() == 0
