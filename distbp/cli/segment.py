from typing import Any

import click

from distbp import vision
from distbp.cli import pictures


@click.command("segment")
@click.argument("image")
@click.argument("scribbles")
@pictures.options
def command(image: str, scribbles: str, **options: Any) -> None:
    """Split a picture into regions, one for each colour of the scribbles.

    Draw them on a transparent layer, on a plain background, or on a copy of the picture.
    """
    pictures.run(vision.segment, [image, scribbles], **options)
