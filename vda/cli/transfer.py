"""`vda transfer`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from vda.cli.common import Benchmark, ConfigFile, Methods, ModelChoice, Overwrite, RayAddress


def transfer(
    settings: Annotated[
        list[str] | None, Argument(metavar="[KEY VALUE]...", help="Overrides of the config.")
    ] = None,
    config_file: ConfigFile = "",
    benchmark: Benchmark = "",
    model: ModelChoice = "",
    method: Methods = None,
    overwrite: Overwrite = False,
    num_gpus: Annotated[int, Option(min=1, help="GPUs for each run, or CPU processes.")] = 1,
    ray_address: RayAddress = "",
) -> None:
    """Compare adaptation methods with baselines, over several seeds.

    After a stop, the same command resumes.

    For example: vda transfer --config-file configs/carla_to_kitti/study.yaml STUDY.SEEDS 0
    """
    from vda.engine.config import read_task
    from vda.engine.config_selection import ConfigSelection

    selection = ConfigSelection(config_file, benchmark, model, method or ())
    study: Any
    if read_task(selection.find_base_file()) == "segmentation":
        from vda.segmentation.transfer import study
    else:
        from vda.detection.transfer import study

    config = study.StudyConfig.load(selection, settings or ())
    try:
        study.transfer(config, overwrite, num_gpus, ray_address)
    except KeyboardInterrupt:
        echo("Stopped. The same command, without --overwrite, resumes.", err=True)
        raise
    print((Path(config.output_dir).expanduser() / "table.md").read_text("utf-8"))
