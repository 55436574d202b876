import click

import distbp
from distbp.cli import common, terminal
from distbp.describe import describe


@click.command("info")
@click.argument("model")
@click.option("--evidence", metavar="FILE", help="Observed states, which can lower the width.")
@common.dialect
@common.as_json
def command(model: str, evidence: str | None, dialect: str | None, as_json: bool) -> None:
    """Show a model's size and structure, and what exact inference would need."""
    graph = distbp.read(model, dialect=dialect)
    if isinstance(graph, distbp.store.Store):
        return terminal.summary(graph.summary(), as_json)
    observed = distbp.read_evidence(evidence, graph) if evidence else None
    fields = describe(graph, observed)
    terminal.summary(fields if as_json else fields | {"exact_bytes": None}, as_json)
