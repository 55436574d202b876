import numpy as np
import pytest
from scipy import io, sparse

import distbp
from distbp.io import matrix_market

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


@pytest.mark.parametrize("dtype", ["u1", "u4", "u8", "i4", "f4", "f8"])
@pytest.mark.parametrize("form", [np.array, sparse.coo_array])
def test_every_real_matrix_that_scipy_writes(tmp_path, dtype, form):
    square = np.array([[0, 2, 0], [5, 1, 3], [4, 0, 7]], dtype)
    for dense in (square, square + square.T, square - square.T.astype(float), square[:2]):
        io.mmwrite(tmp_path / "a.mtx", form(dense))
        found = matrix_market.read(tmp_path / "a.mtx")
        np.testing.assert_array_equal(sparse.coo_array(found).toarray(), dense)
    for dense in (square, square + square.T):
        io.mmwrite(tmp_path / "a.mtx", sparse.coo_array(dense), field="pattern")
        np.testing.assert_array_equal(matrix_market.read(tmp_path / "a.mtx").toarray(), dense != 0)


def test_a_long_vector_may_list_one_entry(tmp_path):
    (tmp_path / "b.mtx").write_text(
        "%%MatrixMarket matrix coordinate real general\n5000000 1 1\n2 1 3"
    )
    assert matrix_market.read_vector(tmp_path / "b.mtx", 5_000_000)[:3].tolist() == [0, 3, 0]
