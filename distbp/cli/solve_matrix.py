"""`distbp solve` on a Matrix Market file."""

from typing import Any

import click
import numpy as np

from distbp import gaussian
from distbp.cli import terminal
from distbp.columns import to_arrow
from distbp.io.answers import write_columns
from distbp.io.files import check_output
from distbp.io.matrix_market import read_vector
from distbp.io.report import History, write_report

_SHOWN = 20


def solve(
    model: str,
    information: str | None,
    variances: bool,
    out: str | None,
    report: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    if out:
        check_output(out, (".parquet", ".csv"))
    if report:
        check_output(report, [".html"])
    with terminal.progress() as progress:
        history = History(progress)
        precision = gaussian.read(model)
        size = precision.shape[0]
        vector = read_vector(information, size) if information else np.ones(size)
        result = gaussian.solve(precision, vector, progress=history, **options)
        columns = {"variable": np.arange(len(result.means)), "mean": result.means}
        columns |= {"variance": result.variances()} if variances else {}
    fields = result.summary() | {"information": information or "all ones"}
    if out:
        write_columns({name: to_arrow(values) for name, values in columns.items()}, out, fields)
    elif not as_json:
        terminal.table(
            [
                list(columns),
                *zip(*([f"{x:.8g}" for x in c[:_SHOWN]] for c in columns.values()), strict=True),
            ]
        )
        click.echo("... --out FILE writes them all\n" if len(result.means) > _SHOWN else "")
    if report:
        write_report(report, model, fields, result.report, history)
    terminal.finish(fields, as_json)
