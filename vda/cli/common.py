"""Options that several commands share."""

import csv
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from vda.errors import convert_to_user_error, refuse_url

Output = Annotated[Path, Option(metavar="DIR", help="Directory for the results.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results there.")]
Model = Annotated[
    str,
    Argument(
        help="A saved model, a Hugging Face name or directory, an Ultralytics .pt file, a "
        "detectron2 config or model-zoo name, torchvision:NAME, or (for inference) an ONNX file."
    ),
]
Input = Annotated[
    str,
    Argument(
        help="A video, an image, a directory of images, a dataset, an RTSP or HTTP URL, or a "
        "webcam's number."
    ),
]
Inputs = Annotated[
    list[str],
    Argument(
        metavar="INPUT...",
        help="A video, an image, a directory of images, a dataset, an RTSP or HTTP URL, or a "
        "webcam's number. Several, a directory of videos or a YAML camera list write "
        "cameras/NAME/ for each.",
    ),
]
MinScore = Annotated[
    float | None,
    Option(
        metavar="SCORE",
        help="Write no detection below this. By default the model's recommended threshold for a "
        "live source, and otherwise 0.",
    ),
]
Weights = Annotated[
    str, Option(metavar="FILE", help="For a detectron2 config or torchvision:NAME.")
]
ClassNames = Annotated[
    str, Option(metavar="a,b", help="The model's classes in order, if its weights lack them.")
]
Classes = Annotated[
    str,
    Option(
        metavar="a,b",
        help="Only these of the model's classes, or a text-prompted model's prompts. Quote "
        "commas as in CSV.",
    ),
]
Frames = Annotated[str, Option(metavar="FIRST:LAST[:STEP]", help="From 1, both ends included.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"], Option(help="auto is the fastest.")
]
RayAddress = Annotated[
    str,
    Option(metavar="ADDRESS", help="Run on this Ray cluster: auto, HOST:PORT or ray://HOST:PORT."),
]
ConfigFile = Annotated[str, Option(metavar="FILE", help="Your own YAML, or a shipped one.")]
Benchmark = Annotated[
    str, Option(metavar="NAME", help="Instead of --config-file, such as carla_to_kitti.")
]
ModelChoice = Annotated[
    str,
    Option(
        metavar="NAME",
        help="Replaces the model: a name in configs/models/, a vda config, or a trained model.",
    ),
]
Methods = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Replaces the methods, such as best or da_faster. Repeatable."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


def parse_name_list(text: str) -> list[str]:
    """Split `text` as one CSV row, so that an item in double quotes may contain commas."""
    refuse_url(text, "names separated by commas")
    with convert_to_user_error(repr(text), "cannot read as a comma-separated list", csv.Error):
        items = next(csv.reader([text], skipinitialspace=True))
    return [item.strip() for item in items if item.strip()]
