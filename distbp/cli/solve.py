import os
import sys
from typing import Any

import click
import numpy as np

import distbp
from distbp.cli import common, terminal
from distbp.io.answers import ENDINGS
from distbp.io.files import check_output, ending
from distbp.io.report import History, write_report
from distbp.methods import registry
from distbp.model.observing import Catalogue, parse_observation
from distbp.runtime.locations import Location
from distbp.runtime.run import Run
from distbp.store import manifest
from distbp.store.evidence import catalogue

_SHOWN_VARIABLES = 100


@click.command("solve")
@click.argument("model")
@click.option("--task", type=click.Choice(list(ENDINGS)), help="[default: marginals]")
@click.option("--evidence", metavar="FILE", help="Observed states, in UAI's format.")
@click.option("--observe", metavar="NAME=STATE", multiple=True, help="One observed state.")
@click.option("--information", metavar="FILE", help="For a .mtx precision.  [default: all ones]")
@click.option("--variances", is_flag=True, help="For a .mtx precision: compute them too.")
@common.dialect
@common.options()
@click.option(
    "--out",
    metavar="FILE",
    help=".parquet, .csv, or UAI's .MAR, .PR or .MAP; for a store, a folder.",
)
@common.report
@common.as_json
def command(
    model: str,
    task: str | None,
    evidence: str | None,
    observe: tuple[str, ...],
    information: str | None,
    variances: bool,
    dialect: str | None,
    out: str | None,
    report: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compute marginals, log Z or a MAP assignment; or the means of a Gaussian in a .mtx file."""
    if ending(model) == ".mtx":
        from distbp.cli import solve_matrix

        if evidence or observe:
            raise distbp.InputError("a precision matrix takes no evidence; give --information")
        return solve_matrix.solve(
            model, information, variances, out, report, as_json, **common.given(options)
        )
    if information or variances:
        raise distbp.InputError("--information and --variances are for .mtx files")
    task = task or "marginals"
    clock, stored = Run(distbp.Options()), is_store(model)
    if stored:
        if out and ending(out) in (".csv", ".mar", ".pr", ".map"):
            raise distbp.InputError("a store's result is a folder of Parquet files; name a folder")
        if out and report and Location.of(out).holds(Location.of(report)):
            raise distbp.InputError("the report needs a place outside the folder of the result")
        options["out"] = out
    else:
        registry.checked(options)
    if out and not stored:
        check_output(out, ENDINGS[task])
    if report:
        check_output(report, [".html"])
    with terminal.progress() as progress:
        with clock.phase("read"):
            graph = distbp.read(model, dialect=dialect)
            observed = _evidence(graph, evidence, observe)
        solve = distbp.map_assignment if task == "map" else distbp.marginals
        history = History(progress)
        result = solve(graph, observed, progress=history, **options)
        reason = getattr(result, "log_z_reason", None)
        unanswered = reason and (task == "logz" or ending(out or "") == ".pr")
        if out and not stored and not (unanswered and ending(out) == ".pr"):
            with clock.phase("write"):
                distbp.write_result(result, out)
    if not (out or as_json or task == "logz"):
        terminal.table(result.rows(_SHOWN_VARIABLES))
        if graph.num_variables > _SHOWN_VARIABLES:
            click.echo(f"... of {graph.num_variables:,} variables; --out FILE writes them all")
        click.echo()
    fields = result.summary()
    fields["seconds"] = fields["seconds"] | clock.seconds
    if report:
        write_report(
            report,
            str(Location.of(model)) if "://" in model else model,
            fields,
            result.report,
            history,
        )
    if unanswered:
        terminal.summary(fields, as_json)
        terminal.say(f"no estimate of log Z: {reason}")
        sys.exit(3)
    terminal.finish(fields, as_json)


def is_store(model: str) -> bool:
    return ("://" in model or os.path.isdir(model)) and (
        Location.of(model) / manifest.MANIFEST
    ).exists()


def _evidence(graph: Any, path: str | None, observe: tuple[str, ...]) -> Any:
    variables, states = (
        (column.tolist() for column in distbp.read_evidence(path, graph)) if path else ([], [])
    )
    titles = Catalogue.of(graph) if isinstance(graph, distbp.FactorGraph) else catalogue(graph)
    for variable, state in (parse_observation(titles, text) for text in observe):
        variables.append(variable)
        states.append(state)
    return (np.array(variables), np.array(states)) if variables else None
