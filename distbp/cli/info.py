import click

import distbp
from distbp.cli import common, terminal
from distbp.describe import describe


@click.command("info")
@click.argument("model")
@common.as_json
def command(model: str, as_json: bool) -> None:
    """Show a model's size and structure."""
    terminal.summary(describe(distbp.read(model)), as_json)
