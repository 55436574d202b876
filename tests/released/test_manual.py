"""The Python examples of a released manual run unchanged. Each file holds one page's, in order."""

import runpy
from pathlib import Path

import pytest

PAGES = sorted(Path(__file__).with_name("manual").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run_and_print(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(page))
    printed = capsys.readouterr().out
    assert printed and "nan" not in printed
