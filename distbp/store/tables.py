"""The Parquet and Arrow tables of a model folder, a piece at a time."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distbp.columns import to_arrow, to_numpy
from distbp.errors import InputError
from distbp.io.places import Place


class Piece(NamedTuple):
    """A row group of a Parquet file, or a record batch of an Arrow file."""

    file: Place
    number: int

    def read(self, *columns: str) -> pa.RecordBatch:
        """At least these columns; all if none is named."""
        if not self.file.path.lower().endswith(".parquet"):
            return self.file.read_batch(self.number)
        import pyarrow.parquet as pq

        with self.file.reading(), self.file.system.open_input_file(self.file.path) as file:
            table = pq.ParquetFile(file).read_row_group(
                self.number, list(columns) or None, use_threads=False
            )
        return pa.RecordBatch.from_arrays(
            [c.combine_chunks() for c in table.columns], table.column_names
        )


@contextlib.contextmanager
def naming(place: Place) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            str(error) if str(error).startswith(str(place)) else f"{place}: {error}"
        ) from None


def files(folder: Place) -> list[Place]:
    return [folder / name for name in folder.names() if name[0] not in "._"]


def pieces(folder: Place) -> list[Piece]:
    import pyarrow.parquet as pq

    found = []
    for file in files(folder):
        with file.reading(), file.system.open_input_file(file.path) as source:
            if file.path.lower().endswith(".parquet"):
                count = pq.ParquetFile(source).num_row_groups
            else:
                count = pa.ipc.open_file(source).num_record_batches
        found += [Piece(file, number) for number in range(count)]
    return found


def numbers(
    batch: pa.RecordBatch, name: str, dtype: type, widths: np.ndarray | int | None = None
) -> np.ndarray:
    """A column; with `widths`, a column of lists of those lengths, flattened."""
    if not batch.num_rows:  # tools give the columns of an empty table any type
        return np.empty(0, dtype)
    if name not in batch.schema.names:
        raise InputError(f"the column {name} is missing")
    column, nulls = batch.column(name), batch.column(name).null_count
    if widths is not None and not nulls:
        lengths = getattr(column.type, "list_size", 1)  # a plain number counts as a list of one
        if hasattr(column, "offsets"):
            lengths = to_numpy(column.value_lengths())
        if np.any(lengths != widths):
            raise InputError(f"the column {name} needs lists, each of the right length")
        column = column.flatten() if hasattr(column.type, "value_field") else column
    if column.null_count:
        raise InputError(f"the column {name} has nulls")
    try:
        return to_numpy(column.cast(pa.from_numpy_dtype(dtype)))
    except pa.ArrowException as error:
        raise InputError(
            f"the column {name} does not hold {np.dtype(dtype).name}: {error}"
        ) from None


def lists(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(to_arrow(rows.ravel()), int(np.prod(rows.shape[1:])))


def batch(columns: dict[str, pa.Array]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
