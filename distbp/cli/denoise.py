from typing import Any

import click

from distbp import vision
from distbp.cli import pictures


@click.command("denoise")
@click.argument("image")
@click.option("--noise", type=float, help="Its deviation, in pixel values.  [default: estimated]")
@click.option("--levels", type=int, help="Values per channel.  [default: finer than the noise]")
@pictures.options
def command(image: str, **options: Any) -> None:
    """Remove noise from a picture and keep its edges."""
    pictures.run(vision.denoise, [image], **options)
