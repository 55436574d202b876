"""Truncated or mangled files are read or refused; nothing else may happen."""

import contextlib
import re

import numpy as np
import pytest

import distbp
from tests.io import test_networks, test_uai
from tests.slam import test_slam

SAMPLES = {
    "m.uai": test_uai.CLEAN,
    "m.bif": test_networks.BIF,
    "j.bif": test_networks.JAVA_BIF,
    "m.net": test_networks.NET,
    "m.xml": test_networks.XML,
    "m.fg": test_networks.FG,
    "m.g2o": test_slam.G2O,
    "v.txt": "ODOMETRY 0 1 1 0 0.1 1 0 0 1 0 1\nLANDMARK 1 2 3 4 0.4 0 0.4\n",
    "t.graph": "VERTEX3 0 0 0 0 0 0 0\nEDGE3 0 1 1 0 0 0.1 0.2 0.3\n",
    "m.mtx": "%%MatrixMarket matrix coordinate real symmetric\n2 2 3\n1 1 2.0\n2 1 -1\n2 2 2\n",
}
INTRUDERS = [
    "",
    "0",
    "-1",
    "2",
    "1000000000000",
    "1e999",
    "nan",
    "0.5",
    "9" * 30,
    "é",
    '"',
    "(",
    "}",
    ";",
    "\0",
    "\n",
]


def solve(path):
    if path.suffix == ".mtx":
        return distbp.gaussian.solve(distbp.gaussian.read(path)).means
    if path.suffix in (".g2o", ".txt", ".graph"):
        return distbp.slam.optimize(distbp.slam.read(path)).poses
    return distbp.marginals(distbp.read(path)).beliefs.values


@pytest.mark.parametrize("name", SAMPLES)
def test_every_reader_survives(name, tmp_path):
    text, random, path = SAMPLES[name], np.random.default_rng(0), tmp_path / name
    words = re.split(r"(\s+)", text)
    versions = [text[:end] for end in range(0, len(text), 3)]
    for at in random.integers(len(words), size=250):
        versions.append(
            "".join([*words[:at], INTRUDERS[random.integers(len(INTRUDERS))], *words[at + 1 :]])
        )
    for version in versions:
        path.write_text(version)
        with contextlib.suppress(distbp.InputError):
            assert np.isfinite(solve(path)).all(), version
