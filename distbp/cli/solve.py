from typing import Any

import click
import numpy as np

import distbp
from distbp.cli import common, terminal
from distbp.io.answers import ENDINGS
from distbp.io.files import check_output, ending
from distbp.model.evidence import parse_observation
from distbp.runtime.stopwatch import Stopwatch

_SHOWN_VARIABLES, _SHOWN_STATES = 100, 12


@click.command("solve")
@click.argument("model")
@click.option("--task", type=click.Choice(list(ENDINGS)), help="[default: marginals]")
@click.option("--evidence", metavar="FILE", help="Observed states, in UAI's format.")
@click.option("--observe", metavar="NAME=STATE", multiple=True, help="One observed state.")
@click.option("--information", metavar="FILE", help="For a .mtx precision.  [default: all ones]")
@click.option("--variances", is_flag=True, help="For a .mtx precision: compute them too.")
@common.options()
@click.option("--out", metavar="FILE", help=".parquet, .csv, or UAI's .MAR, .PR or .MAP.")
@common.as_json
def command(
    model: str,
    task: str | None,
    evidence: str | None,
    observe: tuple[str, ...],
    information: str | None,
    variances: bool,
    out: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compute marginals, log Z or a MAP assignment; or the means of a Gaussian in a .mtx file."""
    if ending(model) == ".mtx":
        from distbp.cli import solve_matrix

        if evidence or observe:
            raise distbp.InputError("a precision matrix takes no evidence; give --information")
        return solve_matrix.solve(
            model, information, variances, out, as_json, **common.given(options)
        )
    if information or variances:
        raise distbp.InputError("--information and --variances are for .mtx files")
    task = task or "marginals"
    distbp.Options(**options)
    if out:
        check_output(out, ENDINGS[task])
    clock = Stopwatch()
    with terminal.progress() as progress:
        with clock.phase("read"):
            graph = distbp.read(model)
            pairs = np.array([parse_observation(graph, text) for text in observe], np.int64)
            observed = pairs.reshape(-1, 2).T
            if evidence:
                observed = np.hstack((observed, distbp.read_evidence(evidence, graph)))
        solve = distbp.map_assignment if task == "map" else distbp.marginals
        result = solve(graph, tuple(observed), progress=progress, **options)
        if out:
            with clock.phase("write"):
                distbp.write_result(result, out)
    if not (out or as_json or task == "logz"):
        terminal.table(result.rows(_SHOWN_VARIABLES, _SHOWN_STATES))
        if graph.num_variables > _SHOWN_VARIABLES:
            click.echo(f"... of {graph.num_variables:,} variables; --out FILE writes them all")
        click.echo()
    facts = result.summary()
    terminal.finish(facts | {"seconds": facts["seconds"] | clock.read()}, as_json)
