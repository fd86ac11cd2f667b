"""Print what `vda classify` scores with each method that `auto` tries, and with `auto`.

    python tools/benchmarks/choice.py DOMAIN DOMAIN [DOMAIN ...]

Each is the mean accuracy over all ordered pairs of the labelled domains: as they are, and with a
skewed target, in which all but three classes keep only a tenth of their samples.
"""

import argparse
from itertools import permutations

import numpy as np

from vda.classification.classify import choose_feature_extraction
from vda.classification.method_selection import (
    CANDIDATE_METHODS,
    compute_neighbour_agreements,
    select_method,
)
from vda.classification.results import collect_class_names
from vda.classification.shallow.base import UNLABELLED
from vda.classification.shallow.fitting import AdaptationTask, FittedClassifier
from vda.data.samples import read_samples


def compute_accuracies(classes: list[str], source: tuple, target: tuple) -> list[float]:
    """Return each candidate's accuracy, then `auto`'s. A domain is (features, labels)."""
    (source_features, labels), (target_features, target_labels) = source, target
    task = AdaptationTask(
        source_features,
        labels,
        0 * labels,
        target_features,
        np.full(len(target_features), UNLABELLED),
    )
    scores = {}
    for name in CANDIDATE_METHODS:
        predictions = FittedClassifier(classes, name, task).predict_proba(target_features).argmax(1)
        scores[name] = 100 * np.mean(predictions == target_labels)
    return [*scores.values(), scores[select_method(compute_neighbour_agreements(classes, task))]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("domains", nargs="+")
    sample_sets = [read_samples(name) for name in parser.parse_args().domains]
    classes = collect_class_names(sample_sets)
    extraction = choose_feature_extraction(sample_sets[0])
    rng = np.random.default_rng(1)
    domains = [
        (
            extraction.extract_features(samples, "auto"),
            np.array([*map(classes.index, samples.labels)]),
        )
        for samples in sample_sets
    ]
    header = ["Target", *CANDIDATE_METHODS, "auto"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, retained_fraction in ("whole", 1), ("skewed", 0.1):
        table = []
        for source, (features, target_labels) in permutations(domains, 2):
            is_majority_class = np.isin(target_labels, rng.choice(len(classes), 3, replace=False))
            keep_mask = is_majority_class | (rng.random(len(target_labels)) < retained_fraction)
            table.append(
                compute_accuracies(classes, source, (features[keep_mask], target_labels[keep_mask]))
            )
        print(f"| {name} | {' | '.join(f'{mean:.1f}' for mean in np.mean(table, 0))} |", flush=True)


if __name__ == "__main__":
    main()
