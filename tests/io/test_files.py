"""Packed files, and bytes that are not UTF-8."""

import bz2
import gzip
import lzma

import pytest

import distbp
from distbp.io import files
from tests.io import test_networks, test_uai

PACKERS = {".gz": gzip, ".xz": lzma, ".BZ2": bz2}


@pytest.mark.parametrize("suffix", PACKERS)
def test_packed_files_are_read_and_written(tmp_path, suffix):
    path, packer = tmp_path / f"m.uai{suffix}", PACKERS[suffix]
    path.write_bytes(packer.compress(test_uai.CLEAN.encode()))
    distbp.write(graph := distbp.read(path), path)
    assert graph.states.tolist() == [2, 3, 1]
    whole = path.read_bytes()
    assert packer.decompress(whole).startswith(b"MARKOV\n3\n2 3 1\n")
    with pytest.raises(distbp.InputError, match="limited to 10 characters"):
        files.read_text(path, 10)
    for damaged in (whole[:-9], test_uai.CLEAN.encode()):
        path.write_bytes(damaged)
        with pytest.raises(distbp.InputError, match=r"m\.uai"):
            distbp.read(path)


def test_a_tiny_packed_file_cannot_fill_the_memory(tmp_path):
    (tmp_path / "s.uai.bz2").write_bytes(bz2.compress(b" " * 2**22) * 40)
    with pytest.raises(distbp.InputError, match="may grow 8,192 times"):
        sum(map(len, files.read_chunks(tmp_path / "s.uai.bz2")))


@pytest.mark.parametrize(
    ("name", "text", "mark"),
    [
        ("m.uai", test_uai.CLEAN, "#"),
        ("m.fg", test_networks.FG, "#"),
        ("m.bif", test_networks.BIF, "//"),
        ("m.net", test_networks.NET, "%"),
    ],
)
def test_a_stray_byte_matters_only_outside_comments(tmp_path, name, text, mark):
    (path := tmp_path / name).write_text(text)
    expected = distbp.marginals(distbp.read(path)).beliefs.values
    path.write_bytes(f"{mark} modèle\n".encode("latin-1") + text.encode())
    assert distbp.marginals(distbp.read(path)).beliefs.values.tolist() == expected.tolist()
    path.write_bytes("\n\nmodèle\n".encode("latin-1") + text.encode())
    with pytest.raises(distbp.InputError, match=":3: not UTF-8"):
        distbp.read(path)
