"""Truncated or mangled files are read or refused; nothing else may happen."""

import contextlib
import io
import re

import numpy as np
import pytest
from PIL import Image

import distbp
from tests.io import test_dialects, test_networks, test_uai
from tests.slam import test_slam

SAMPLES = {
    "m.uai": test_uai.CLEAN,
    "b.uai": test_dialects.SHIFT,
    "a.uai": "MARKOV\n2 # nbr Nodes\n2 2\n1\n2 1 0\n\n4 # {1, 0}\n  1 2\n  3 4\n",
    "m.bif": test_networks.BIF,
    "j.bif": test_networks.JAVA_BIF,
    "m.net": test_networks.NET,
    "m.xml": test_networks.XML,
    "m.fg": test_networks.FG,
    "m.g2o": test_slam.G2O,
    "v.txt": "ODOMETRY 0 1 1 0 0.1 1 0 0 1 0 1\nLANDMARK 1 2 3 4 0.4 0 0.4\n",
    "t.graph": "VERTEX3 0 0 0 0 0 0 0\nEDGE3 0 1 1 0 0 0.1 0.2 0.3\n",
    "m.mtx": "%%MatrixMarket matrix coordinate real symmetric\n2 2 3\n1 1 2.0\n2 1 -1\n2 2 2\n",
    "a.mtx": "%%MatrixMarket matrix array real general\n2 2\n2.0\n-1\n-1\n2\n",
    "m.alist": "3 2\n2 2\n1 2 1\n2 2\n1 0\n1 2\n2 0\n1 2\n2 3\n",
    "m.qc": "3 2 4\n\n0 1 -1\n2 -1 3\n\n1 1 0\n",
    "m.evid": "1\n2\n0 1\n1 2\n",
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
    "٣",
    "²",
    '"',
    "(",
    "}",
    ";",
    "\0",
    "\n",
]


def read(path):
    """Read the file; return what solves it."""
    if path.suffix == ".mtx":
        matrix = distbp.gaussian.read(path)
        return lambda: distbp.gaussian.solve(matrix).means
    if path.suffix in (".g2o", ".txt", ".graph"):
        poses = distbp.slam.read(path)
        return lambda: distbp.slam.optimize(poses).poses
    if path.suffix in (".alist", ".qc"):
        code = distbp.ldpc.read(path)
        return lambda: code.decode(np.ones(code.n)).bits
    if path.suffix == ".evid":
        graph = distbp.generate.grid((2,), 3)
        evidence = distbp.read_evidence(path, graph)
    else:
        graph, evidence = distbp.read(path), None
    return lambda: distbp.marginals(graph, evidence).beliefs.values


def mangled(text, random):
    yield from (text[:end] for end in range(0, len(text), 3))
    words = re.split(r"(\s+)", text)
    for at in random.integers(len(words), size=250):
        yield "".join([*words[:at], INTRUDERS[random.integers(len(INTRUDERS))], *words[at + 1 :]])
    for parts in (re.findall(r"\S+\s*", text), text.splitlines(keepends=True)):
        for a, b in random.integers(len(parts), size=(20, 2)):
            swapped = parts.copy()
            swapped[a], swapped[b] = parts[b], parts[a]
            yield from map(
                "".join, (swapped, parts[:a] + parts[a + 1 :], parts[: a + 1] + parts[a:])
            )


@pytest.mark.parametrize("name", SAMPLES)
def test_every_reader_survives(name, tmp_path):
    path, reasons = tmp_path / name, []
    for version in mangled(SAMPLES[name], np.random.default_rng(0)):
        path.write_text(version)
        try:
            solve = read(path)
        except distbp.InputError as error:
            reasons.append(str(error).removeprefix(str(path)))
            continue
        with contextlib.suppress(distbp.InputError):
            assert np.isfinite(solve()).all(), version
    assert [reason for reason in reasons if not re.match(r":\d+: \S", reason)] == []


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "BMP", "PPM", "WEBP", "GIF"])
def test_the_picture_reader_survives(kind, tmp_path):
    random, saved, exif = np.random.default_rng(0), io.BytesIO(), Image.Exif()
    exif[274] = 6  # the orientation
    Image.fromarray(random.integers(256, size=(5, 4, 3), dtype=np.uint8)).save(
        saved, kind, exif=exif
    )
    whole = saved.getvalue()
    for at in range(min(len(whole), 150)):
        for rest in (b"", b"\2" + whole[at + 1 :], b"\5" + whole[at + 1 :]):
            (tmp_path / "a").write_bytes(whole[:at] + rest)
            with contextlib.suppress(distbp.InputError):
                assert distbp.vision.read_image(tmp_path / "a").ndim == 3


def test_a_photograph_with_an_odd_tag_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[274], exif[305] = 6, "abc"
    odd = exif.tobytes().replace(b"\x01\x31", b"\x01\x1a")  # the text becomes a resolution
    Image.new("L", (4, 2)).save(tmp_path / "a.jpg", exif=odd, dpi=(72, 72))
    assert distbp.vision.read_image(tmp_path / "a.jpg").shape == (4, 2, 1)


@pytest.mark.parametrize(
    "pixels", [np.ones((2, 2)), np.ones((2, 2, 5), "u1"), np.ones(2, "u1"), None]
)
def test_only_pictures_are_written(tmp_path, pixels):
    with pytest.raises(distbp.InputError, match="a picture is"):
        distbp.vision.write_image(pixels, tmp_path / "a.png")
