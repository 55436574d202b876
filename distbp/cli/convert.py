import click

import distbp
from distbp.io.files import check_output
from distbp.io.models import WRITTEN


@click.command("convert")
@click.argument("model")
@click.argument("out")
def command(model: str, out: str) -> None:
    """Write a model in the format that OUT's ending names: .uai, .LG, .bif or .fg."""
    check_output(out, WRITTEN)
    distbp.write(distbp.read(model), out)
