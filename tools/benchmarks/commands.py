"""Time every command on a small input and on a large one, start-up included.

    python tools/benchmarks/commands.py [--only detect track ...]

The models are tiny and untrained, so that the times are vda's own and not a network's.
The Python function behind a command takes the time shown less that of the imports. Unix only.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCALE_NAMES = "small", "large"  # the keys of command_inputs.SCALES
TRAINING_ARGUMENTS = (
    "--config-file demo/source_only.yaml SOLVER.MAX_ITER 20 DATASETS.TRAIN coco.json "
    "DATASETS.UNLABELED yolo/images ADAPT.MEAN_TEACHER {} OUTPUT_DIR out"
)
SHORT_RUN = "SOLVER.MAX_ITER 20 OUTPUT_DIR out"
TRAINED_DETECTOR_ARGUMENTS = (
    "--config-file demo/source_only.yaml MODEL.WEIGHTS model DATASETS.TRAIN coco.json "
    "OUTPUT_DIR out"
)
DIGIT_ARGUMENTS = (
    "--config-file classification/digits.yaml DATASETS.TRAIN images.npz "
    f"DATASETS.UNLABELED images.npz {SHORT_RUN}"
)
KERNEL_ARGUMENTS = "--source kernel_source.npz --target kernel_target.npz --output out"
COMMANDS = {
    "--help": "--help",
    "data inspect": "data inspect coco.json --output out/sheet.jpg",
    "data convert": "data convert yolo --output out/labels.json",
    "data select": "data select model yolo/images --output out/selected.txt",
    "evaluate": "evaluate coco.json results.json",
    "train": f"train {TRAINING_ARGUMENTS}",
    "transfer": f"transfer {TRAINING_ARGUMENTS} STUDY.SEEDS 0",
    "detect": "detect model video.mp4 --output out",
    "detect --track": "detect model video.mp4 --track --output out",
    "adapt": "adapt model video.mp4 --output out",
    "stream": "stream model video.mp4 --output out",
    "track": "track det.txt --output out",
    "evaluate, tracks": "evaluate gt.txt tracks.txt",
    "export": "export model --format onnx --output out/model.onnx",
    "classify": "classify --source source.npz --target target.npz --method coral --output out",
    "classify, tsvm": f"classify {KERNEL_ARGUMENTS} --method tsvm",
    "classify, stm": f"classify {KERNEL_ARGUMENTS} --method stm",
    "classify, dt_svm": f"classify {KERNEL_ARGUMENTS} --labelled few.npz --method dt_svm",
    "classify, a_mkl": f"classify {KERNEL_ARGUMENTS} --labelled few.npz --method a_mkl",
    "data generate --actions": "data generate --actions --output out",
    "train, ta3n": "train --config-file classification/toy_actions.yaml DATASETS.TRAIN clips "
    f"DATASETS.UNLABELED clips DATASETS.TEST clips {SHORT_RUN}",
    "train, cool_tsn": "train --config-file classification/toy_actions_cool_tsn.yaml "
    f"DATASETS.TRAIN clips DATASETS.LABELED clips DATASETS.TEST clips {SHORT_RUN}",
    "train, pixelda": f"train {DIGIT_ARGUMENTS} ADAPT.METHOD pixelda",
    "train, cogan": f"train {DIGIT_ARGUMENTS} ADAPT.METHOD cogan",
    "train, pose": "train --config-file pose/rotated_digits.yaml DATASETS.TRAIN yolo/images "
    "DATASETS.LABELED masked/images DATASETS.UNLABELED yolo/images DATASETS.TEST masked/images "
    f"{SHORT_RUN}",
    "train, LSDA": f"train {TRAINED_DETECTOR_ARGUMENTS} ADAPT.LSDA.IMAGES masked/images",
    "train, BOX_SVM": f"train {TRAINED_DETECTOR_ARGUMENTS} ADAPT.BOX_SVM.METHOD taylor "
    "ADAPT.BOX_SVM.LABELLED coco.json",
    **{
        f"adapt, {name}": "adapt model video.mp4 --output out --recipe verifier=true "
        f"--recipe verifier_model={name}"
        for name in ("logistic", "ferns", "mil_boost", "neighbours")
    },
    "track, particle": "track det.txt --motion-model particle --output out",
    "train, segmentation": "train --config-file segmentation/own_data/source_only.yaml "
    "MODEL.WEIGHTS segmenter DATASETS.TRAIN masked DATASETS.UNLABELED masked/images "
    f"ADAPT.SELF_TRAINING {{}} {SHORT_RUN}",
    "segment": "segment segmenter video.mp4 --output out",
    "segment --overlays": "segment segmenter video.mp4 --overlays --output out",
    "evaluate, masks": "evaluate masked predicted",
}


def time_command(arguments: list[str], root: Path) -> str:
    """Return table cells for one run in `root`: seconds, import seconds and peak MiB."""
    start_time = time.perf_counter()
    command = [sys.executable, "-X", "importtime", "-m", "vda", *arguments]
    environment = os.environ | {"XDG_CACHE_HOME": str(root.absolute() / "cache")}
    with subprocess.Popen(
        command, cwd=root, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output[-2000:])
    imports = sum(map(int, re.findall(r"import time: +(\d+)", output))) / 1e6
    return f"{time.perf_counter() - start_time:.2f} | {imports:.2f} | {usage.ru_maxrss / 1024:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(COMMANDS))
    parser.add_argument("--inputs", type=Path, help="a directory in which to keep the inputs")
    parser.add_argument("--write", choices=SCALE_NAMES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write:
        from command_inputs import SCALES, write_inputs

        write_inputs(arguments.inputs / arguments.write, SCALES[arguments.write])
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs = arguments.inputs or Path(temporary_directory)
        # In a process of its own, since a child's peak memory starts at its parent's.
        for name in (name for name in SCALE_NAMES if not (inputs / name).exists()):
            subprocess.run(
                [sys.executable, __file__, "--inputs", inputs, "--write", name], check=True
            )
        print("| Command | Small, s | Imports, s | MiB | Large, s | Imports, s | MiB |")
        print("|---" * 7 + "|")
        for name in arguments.only:
            cells = []
            for scale in SCALE_NAMES:
                for directory_name in "out", "cache":
                    shutil.rmtree(inputs / scale / directory_name, ignore_errors=True)
                cells.append(time_command(COMMANDS[name].split(), inputs / scale))
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
