"""The `vda` command. Each command imports its implementation lazily, so that `--help` is fast."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import vda
from vda.cli import (
    camera,
    classify,
    data,
    demo,
    detect,
    evaluate,
    export,
    segment,
    track,
    train,
    transfer,
)
from vda.errors import UserError
from vda.garbage_collection import reduce_full_garbage_collections
from vda.redaction import redact_console, redact_text, register_urls

app = typer.Typer(
    help="Adapt an object detector to new images without new labels, and see whether it helped.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
for name, help_text in camera.HELP.items():
    app.command(name, help=help_text)(camera.create_command(name))
for command in train.train, transfer.transfer, detect.detect, track.track, evaluate.evaluate:
    app.command()(command)
app.command()(segment.segment)
app.command()(export.export)
app.command()(classify.classify)
app.add_typer(data.app, name="data")


def _print_version(requested: bool) -> None:
    if requested:
        print(f"vda {vda.__version__}")
        raise typer.Exit


@app.callback()
def _configure_logging(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    from vda.logs import log_to_console

    log_to_console()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line on `arguments`, by default the process's. Always raises SystemExit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # class names need not fit the console's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    for argument in sys.argv[1:] if arguments is None else arguments:
        register_urls(argument.partition("=")[2] if argument.startswith("-") else argument)
    redact_console()
    # SIGTERM, from a job scheduler, systemd or Docker, raises KeyboardInterrupt as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    reduce_full_garbage_collections()
    # Read when torch is imported. MPS lacks some operators, such as grid_sample's gradient.
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    try:
        app(arguments, prog_name="vda")
    except (UserError, OSError) as error:
        sys.exit(redact_text(f"error: {error}"))
    except MemoryError as error:
        sys.exit(f"error: out of memory. {error}")
