"""`vda segment`."""

from typing import Annotated

from typer import Argument, Option

from vda.cli.common import Device, Frames, Input, Output, Overwrite, Precision


def segment(
    model: Annotated[
        str,
        Argument(help="A saved model, its ONNX export, or a Hugging Face name or directory."),
    ],
    input: Input,
    output: Output,
    frames: Frames = "",
    overlays: Annotated[
        bool, Option("--overlays", help="Also draw each mask on its image, in overlays/.")
    ] = False,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Label every pixel. Writes masks/STEM.png, whose values are lines of classes.txt, from 0."""
    from vda.data.frames import ALL_FRAMES, parse_frame_range
    from vda.segmentation.segment import segment

    frame_range = parse_frame_range(frames) if frames else ALL_FRAMES
    path = segment(model, input, output, frame_range, overlays, device, precision, overwrite)
    print(f"Wrote {path}")
