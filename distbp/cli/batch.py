import collections
import sys
from typing import Any

import click

from distbp import batch
from distbp.cli import common, terminal
from distbp.io.answers import ENDINGS


@click.command("batch")
@click.argument("inputs", nargs=-1)
@click.option("--pair", nargs=2, multiple=True, metavar="LEFT RIGHT", help="A stereo pair.")
@click.option("--out", metavar="FOLDER", required=True, help="For the results and summary.csv.")
@click.option("--task", type=click.Choice(list(ENDINGS)), default="marginals", help="For models.")
@click.option("--robust", is_flag=True, help="For pose graphs: reject false loop closures.")
@click.option(
    "--dialect",
    type=str.lower,
    metavar="NAME",
    help="As for solve or slam.  [default: what each file shows]",
)
@common.options(
    "method", "tolerance", "max_iterations", "time_limit", "memory_limit", "workers", "address"
)
@common.as_json
def command(
    inputs: tuple[str, ...],
    pair: tuple[tuple[str, str], ...],
    out: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Solve many models, pose graphs and stereo pairs as Ray tasks. A rerun skips finished ones."""
    if not (inputs or pair):
        raise click.UsageError("give at least one input")
    with terminal.status("starting") as show:

        def progress(done: int, total: int) -> None:
            show(f"{done:,} of {total:,} inputs")

        rows = batch.run(
            [*inputs, *pair], out, progress=progress, **common.given(options)
        ).to_pylist()
    for row in rows:
        if row["error"]:
            terminal.say(
                f"{row['status']}: {row['error']}"
                + f" ({row['input']})" * (row["input"] not in row["error"])
            )
    counts = collections.Counter(row["status"].replace(" ", "_") for row in rows)
    fields = {name: counts[name] for name in ("converged", "not_converged", "failed")}
    terminal.summary(fields | {"skipped": sum(row["skipped"] for row in rows)}, as_json)
    sys.exit(2 if counts["failed"] else 3 if counts["not_converged"] else 0)
