import runpy
from pathlib import Path

import pytest


def main_of(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "examples" / name))["main"]


@pytest.mark.slow
def test_the_learned_crf_beats_its_start_on_unseen_pictures():
    before, after = main_of("denoising_crf.py")()
    assert after < before / 2


@pytest.mark.slow
def test_the_turbo_code_corrects_nearly_all_errors():
    received, decoded = main_of("turbo.py")()
    assert received > 0.1 and decoded < 0.003
