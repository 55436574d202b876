from typing import Any

import click

from distbp import vision
from distbp.cli import pictures


@click.command("stereo")
@click.argument("left")
@click.argument("right")
@click.option("--disparities", type=int, help="How many, from 0.  [default: found in a small copy]")
@pictures.options
def command(left: str, right: str, **options: Any) -> None:
    """Find the disparities of a rectified stereo pair."""
    pictures.run(vision.stereo, [left, right], **options)
