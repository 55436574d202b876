import numpy as np
import pytest

import distbp

MATRIX = "%%MatrixMarket matrix coordinate real symmetric\n2 2 3\n1 1 2.0\n2 1 -1\n2 2 3\n"


@pytest.mark.parametrize(
    "text",
    [
        MATRIX,
        MATRIX.replace("2 1 -1", "1 2 -1"),
        "% a title\n\n" + MATRIX.upper().replace(" ", ";"),
        MATRIX.replace("2 2 3\n1", "2.0e+00 2.0e+00 3.0e+00\n1.0"),
        MATRIX.replace("2 2 3\n1 1 2.0", "2 2 4\n1 1 1.5\n1 1 0.5"),
    ],
)
def test_a_symmetric_matrix_however_it_is_saved(tmp_path, text):
    (tmp_path / "m.mtx").write_text(text)
    assert distbp.gaussian.read(tmp_path / "m.mtx").toarray().tolist() == [[2, -1], [-1, 3]]


def test_both_triangles_of_a_symmetric_matrix_are_refused(tmp_path):
    (tmp_path / "m.mtx").write_text(MATRIX.replace("-1\n2 2 3", "1e-200\n1 2 1e-200"))
    with pytest.raises(distbp.InputError, match=r"m.mtx:5: .*mirror image"):
        distbp.gaussian.read(tmp_path / "m.mtx")


def test_the_information_is_a_row_or_a_column(command, tmp_path):
    matrix, vector, out = (tmp_path / name for name in ("m.mtx", "v.mtx", "means.csv"))
    matrix.write_text(MATRIX)

    def solve(form, body):
        vector.write_text(f"%%MatrixMarket matrix {form} real general\n{body}")
        return command("solve", matrix, "--information", vector, "--out", out)

    for form, body in (("array", "2 1\n5\n0"), ("coordinate", "1 2 1\n1 1 5")):
        assert solve(form, body)[0] == 0
        np.testing.assert_allclose(np.loadtxt(out, delimiter=",", skiprows=1)[:, 1], [3, 1])
    assert "v.mtx: expected a vector of 2" in solve("coordinate", "1000000 1000000 0")[2]
