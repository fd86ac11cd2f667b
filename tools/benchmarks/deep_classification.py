"""Print each deep method's accuracy beside the source-only baseline, at the last step.

    python tools/benchmarks/deep_classification.py [--tasks T ...] [--methods M ...]

A task is a config in configs/classification/.
"""

import argparse
import tempfile

from vda.classification.deep.config import TrainConfig
from vda.classification.deep.methods import METHODS
from vda.classification.deep.train import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tasks", nargs="+", default=["mnist_to_usps", "usps_to_mnist", "mnist_to_mnistm"]
    )
    parser.add_argument("--methods", nargs="+", default=list(METHODS))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE")
    arguments = parser.parse_args()
    heading = ["Method", *arguments.tasks, "Longest, s"]
    print(f"| {' | '.join(heading)} |\n{'|---' * len(heading)}|")
    for method in arguments.methods:
        runs = []
        for task in arguments.tasks:
            with tempfile.TemporaryDirectory() as output:
                settings = ["ADAPT.METHOD", method, "OUTPUT_DIR", output, *arguments.set]
                runs.append(
                    train(TrainConfig.load(f"configs/classification/{task}.yaml", settings))
                )
        scores = [f"{next(iter(run['test'].values()))['accuracy']:.1f}" for run in runs]
        print(
            f"| `{method}` | {' | '.join(scores)} | {max(run['seconds'] for run in runs):.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
