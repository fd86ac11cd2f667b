"""`vda demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from vda.cli.common import Overwrite


def demo(
    output: Annotated[
        Path | None, Option(metavar="DIR", help="By default a new directory under output/.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """See adaptation work on a toy dataset. Needs no data and no download."""
    from vda.demo import run_demo

    print(run_demo(output, overwrite).summary())
