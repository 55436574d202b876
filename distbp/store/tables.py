"""The Parquet and Arrow tables of a model folder, a piece at a time."""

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


def pieces(folder: Place) -> list[Piece]:
    import pyarrow.parquet as pq

    found = []
    for file in (folder / name for name in folder.names() if name[0] not in "._"):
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
    if name not in batch.schema.names:
        raise InputError(f"the column {name} is missing")
    column = batch.column(name)
    try:
        if widths is not None:
            fixed = getattr(column.type, "list_size", None)
            lengths = to_numpy(column.value_lengths()) if fixed is None else fixed
            if np.any(lengths != widths):
                raise InputError(f"a list in the column {name} has the wrong length")
            column = column.flatten() if not column.null_count else column
        if column.null_count:
            raise InputError(f"the column {name} has nulls")
        return (
            to_numpy(column.cast(pa.from_numpy_dtype(dtype))) if len(column) else np.empty(0, dtype)
        )
    except (pa.ArrowException, AttributeError) as error:
        raise InputError(
            f"the column {name} does not hold {np.dtype(dtype).name}: {error}"
        ) from None


def lists(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(to_arrow(rows.ravel()), int(np.prod(rows.shape[1:])))


def batch(columns: dict[str, pa.Array]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
