"""Every container of the same values means the same."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from distbp import InputError
from distbp.model.arrays import integers, real, rectangular, states_or_missing, with_mask
from distbp.model.names import Names

COLUMN = [1, None, 0]
ROWS = [[1, None], [None, None], [0, 1]]
MASKED = np.ma.masked_equal([[1, 9], [9, 9], [0, 1]], 9)
PAIRS = pa.list_(pa.int8(), 2)


class Tensor:
    """Converts only once it is detached, as one that tracks gradients."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("requires grad")

    def detach(self):
        return self

    def cpu(self):
        return np.array(self.values)


@pytest.mark.parametrize(
    "column",
    [
        COLUMN,
        (1, pd.NA, 0),
        [1, np.ma.masked, 0],
        [1.0, np.nan, 0.0],
        [True, None, False],
        np.array(COLUMN),
        MASKED[:, 0],
        MASKED[:, 0].astype(np.uint8),
        np.ma.array([1, "x", 0], object, mask=[0, 1, 0]),
        np.ma.masked_invalid([1, np.inf, 0]),
        *(pd.Series(COLUMN, dtype=kind) for kind in (None, object, "Int8", "Float64", "category")),
        *(pd.array(COLUMN, dtype=kind) for kind in ("boolean", "int64[pyarrow]")),
        *(pl.Series(COLUMN).cast(kind) for kind in (pl.UInt8, pl.Float32, pl.Boolean)),
        pa.array([5, *COLUMN])[1:],
        pa.array(COLUMN).dictionary_encode(),
        pa.chunked_array([[1], [None, 0]]),
        list(pa.array(COLUMN)),
        Tensor([1, np.nan, 0]),
    ],
)
def test_columns_with_a_gap(column):
    assert states_or_missing(column, "x").tolist() == [1, -1, 0]
    np.testing.assert_array_equal(real(column, "x", missing=np.nan), [1, np.nan, 0])
    with pytest.raises(InputError):
        integers(column, "x")


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        MASKED,
        list(MASKED),
        [MASKED[0], None, np.array([0, 1])],
        [pd.Series([1, None]), np.ma.masked, Tensor([0, 1])],
        pd.Series([MASKED[0], None, np.array([0, 1])]),
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS, dtype="Int64"),
        pl.DataFrame(ROWS, orient="row"),
        pl.Series(ROWS),
        pl.Series([[1, None], None, [0, 1]], dtype=pl.Array(pl.Int64, 2)),
        pa.table({"a": COLUMN, "b": [None, None, 1]}),
        pa.array([[5, 5], [1, None], None, [0, 1]], PAIRS)[1:],
        pa.ExtensionArray.from_storage(
            pa.fixed_shape_tensor(pa.int8(), [2]), pa.array(ROWS, PAIRS)
        ),
    ],
)
def test_rows_with_gaps(rows):
    assert states_or_missing(rows, "x").tolist() == [[1, -1], [-1, -1], [0, 1]]
    assert real(rows, "x", missing=7).tolist() == [[1, 7], [7, 7], [0, 1]]
    with pytest.raises(InputError, match=r"x cannot have missing values.*\[0, 1\]"):
        real(rows, "x")


def test_a_tensor_column_keeps_its_axes():
    values = np.arange(48.0).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=[1, 2, 0])
    cells = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), 24)
    column = pa.ExtensionArray.from_storage(kind, cells)
    np.testing.assert_array_equal(real(column, "x"), values.transpose(0, 2, 3, 1))


def test_text_beside_numbers_stays_apart():
    assert rectangular([["a", 1], ["2", "b"]], "x").tolist() == [["a", 1], ["2", "b"]]


@pytest.mark.parametrize(
    "odd", [{1}, {1: 2}, "a", [[1], [1, 2]], [1, [2]], object(), [0.5], [np.inf], [2**63], [2**70]]
)
def test_what_is_no_state_is_refused(odd):
    with pytest.raises(InputError):
        states_or_missing(odd, "x")


def test_names_match_exactly_first_and_never_ambiguously():
    names = Names("state", ["aa", "AA", "Très  bon", "1.5"])
    assert [names[text] for text in ("AA", " aa", "TRE\u0300S bon", "1,50")] == [1, 0, 2, 3]
    with pytest.raises(InputError, match="'Aa' is not a state"):
        names["Aa"]
    names["late"] = 4
    assert names["LATE"] == 4


def test_a_whole_row_of_gaps_is_missing_like_any_other_gap():
    assert with_mask([[np.nan, np.nan], ["a", np.nan]], "cases")[1].tolist() == [[1, 1], [0, 1]]
    array, mask = with_mask([[None, None], [None, np.array([1, 2])]], "cases")
    assert (array.shape, array[~mask].tolist()) == ((2, 2, 2), [1, 2])
