"""`vda data` and its subcommands."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from vda.cli.common import (
    AsJson,
    Classes,
    ClassNames,
    Device,
    Model,
    Output,
    Overwrite,
    Weights,
    parse_name_list,
)

app = Typer(help="Inspect, convert, select from and make datasets.", no_args_is_help=True)

DatasetPath = Annotated[str, Argument(help="A dataset in any format, or a part: 'PATH?KEY=a,b'.")]


@app.command()
def inspect(
    path: DatasetPath,
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="The contact sheet; by default under output/inspect/."),
    ] = None,
    masks: Annotated[
        bool, Option("--masks", help="Read class masks, even if there are boxes too.")
    ] = False,
    samples: Annotated[
        bool, Option("--samples", help="Read it as a classifier does: subdirectories are classes.")
    ] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Check a dataset. Prints its counts and problems, and draws labelled samples."""
    from vda.evaluation.inspection import inspect

    result = inspect(path, output, overwrite, masks, samples)
    print(json.dumps(asdict(result), indent=2) if as_json else result.summary())


@app.command()
def convert(
    path: DatasetPath,
    output: Annotated[Path, Option(metavar="FILE", help="The .json file to write.")],
    to: Annotated[Literal["coco"], Option(help="The format to write.")] = "coco",
    overwrite: Overwrite = False,
) -> None:
    """Write a dataset's labels as COCO. The images stay where they are."""
    from vda.data.convert import convert

    print(f"Wrote {convert(path, output, overwrite)}")


@app.command()
def select(
    model: Model,
    path: Annotated[str, Argument(help="A video, a directory of images, or a dataset.")],
    output: Annotated[
        Path,
        Option(metavar="PATH", help="A review set; or, with a file extension, a list of images."),
    ],
    count: Annotated[int, Option(min=1, help="The number of images.")] = 10,
    classes: Classes = "",
    weights: Weights = "",
    class_names: ClassNames = "",
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Choose images to label: diverse ones on which the model is most uncertain."""
    from vda.detection.select import select

    model_options = {
        "device": device,
        "weights": weights,
        "class_names": parse_name_list(class_names),
    }
    selected_files = select(
        model, path, output, count, parse_name_list(classes), overwrite, **model_options
    )
    print(*selected_files, f"Wrote {output}", sep="\n")


@app.command()
def generate(
    output: Output,
    frames: Annotated[int, Option(min=1, help="Frames in each video.")] = 240,
    seed: Annotated[int, Option(min=0, help="The random seed of the scenes.")] = 0,
    actions: Annotated[
        bool, Option("--actions", help="Write short clips by action instead, to DIR/actions/.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Generate a labelled toy dataset. Its streets are clear, in fog and at night, with tracks."""
    from vda.data.toy import generate
    from vda.data.toy_actions import generate_actions

    if actions:
        generate_actions(output, seed=seed, overwrite=overwrite)
    else:
        generate(output, frames, seed, overwrite)
    print(f"Wrote {output}")
