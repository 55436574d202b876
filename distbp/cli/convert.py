import click

import distbp
from distbp.cli import common
from distbp.io.files import check_output
from distbp.io.models import WRITTEN


@click.command("convert")
@click.argument("model")
@click.argument("out")
@common.dialect
def command(model: str, out: str, dialect: str | None) -> None:
    """Write a model in the format that OUT's ending names: .uai, .LG, .bif or .fg."""
    check_output(out, WRITTEN)
    if not isinstance(graph := distbp.read(model, dialect=dialect), distbp.FactorGraph):
        raise distbp.InputError(f"{graph.folder} is a shard store; convert its model instead")
    distbp.write(graph, out)
