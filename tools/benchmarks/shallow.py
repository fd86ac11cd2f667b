"""Time the shallow estimators: beside skada, or alone as the data grows.

    python tools/benchmarks/shallow.py peers    # needs `pip install skada`
    python tools/benchmarks/shallow.py growth

Both sides get the same rows, classifier, components and bandwidth. A time covers fitting, and
for `peers` also predicting the target. Each `growth` row has a process of its own.
"""

import argparse
import resource
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from vda import classification as vda
from vda.classification.shallow.classifiers import Logistic
from vda.core.kernel_features import compute_median_squared_distance

FEATURE_COUNT, CLASS_COUNT, FACTOR_COUNT = 512, 10, 40
SCALING_METHODS = "SubspaceAlignment", "CORAL", "TCA", "JDA", "KLIEP", "MSDA"


def generate_domains(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return source features, labels and target features from a noisy linear factor model.

    The target has a perturbed mixing matrix and shifted factors. The scales are empirical.
    """
    rng, labels = np.random.default_rng(0), np.arange(count) % CLASS_COUNT
    centres, mixing = (
        rng.normal(0, 0.7, (CLASS_COUNT, FACTOR_COUNT)),
        rng.normal(0, 0.16, (FACTOR_COUNT, FEATURE_COUNT)),
    )
    rows = []
    for shift in 0, 1:
        domain_mixing = mixing + shift * rng.normal(0, 0.05, mixing.shape)
        rows.append(
            (centres[labels] + rng.normal(size=(count, FACTOR_COUNT)) + 0.2 * shift) @ domain_mixing
        )
        rows[-1] += rng.standard_normal(rows[-1].shape, np.float32)
    return rows[0], labels, rows[1]


def build_estimator_pairs(scale: float) -> dict[str, tuple[int, Any, Any]]:
    import skada

    def make_classifier() -> Any:
        return LogisticRegression(max_iter=200)

    def make_weighted_classifier() -> Any:
        return make_classifier().set_fit_request(sample_weight=True)

    # Components differ in scale between the libraries, and `Logistic` follows it.
    rbf: dict[str, Any] = {"kernel": "rbf", "classifier": Logistic(), "normalize": False}
    gamma = 1 / scale
    return {
        "SA": (
            8000,
            vda.SubspaceAlignment(30, make_classifier()),
            skada.SubspaceAlignment(make_classifier(), 30),
        ),
        "CORAL": (8000, vda.CORAL(classifier=make_classifier()), skada.CORAL(make_classifier())),
        "domain classifier": (
            8000,
            vda.DomainClassifier(classifier=make_classifier()),
            skada.DiscriminatorReweight(make_weighted_classifier()),
        ),
        "KLIEP": (
            8000,
            vda.KLIEP(gamma, classifier=make_classifier()),
            skada.KLIEPReweight(make_weighted_classifier(), gamma),
        ),
        "KMM": (
            8000,
            vda.KMM(gamma, classifier=make_classifier()),
            skada.KMMReweight(make_weighted_classifier(), gamma=gamma),
        ),
        "TCA": (
            2000,
            vda.TCA(30, **rbf),
            skada.TransferComponentAnalysis(Logistic(), n_components=30),
        ),
        "TJM": (2000, vda.TJM(30, **rbf), skada.TransferJointMatching(Logistic(), 30, max_iter=10)),
        "exact transport": (
            2000,
            vda.ExactTransport(False, make_classifier()),
            skada.OTMapping(make_classifier(), max_iter=10**8),
        ),
        "entropic transport": (
            8000,
            vda.EntropicTransport(0.05, False, make_classifier()),
            skada.EntropicOTMapping(make_classifier(), norm="median", reg_e=0.05),
        ),
        "class transport": (
            2000,
            vda.ClassTransport(normalize=False, classifier=make_classifier()),
            skada.ClassRegularizerOTMapping(
                make_classifier(), reg_e=0.05 * scale, reg_cl=0.1 * scale
            ),
        ),
    }


def time_call(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start_time, result


def compare_with_skada(names: list[str]) -> None:
    print(
        "| Method | Rows a domain | skada, s | vda, s | Ratio | skada, % | vda, % |\n"
        + "|---" * 7
        + "|"
    )
    for name, (count, vda_estimator, skada_estimator) in build_estimator_pairs(
        compute_median_squared_distance(*generate_domains(500)[::2])
    ).items():
        if names and name not in names:
            continue
        source, labels, target = generate_domains(count)
        features = np.vstack([source, target])
        masked_labels = np.r_[labels, np.full(count, -1)]  # skada's marker for no label
        sample_domain = np.repeat([1, -2], count)  # skada's source ids are positive
        skada_fit_seconds = time_call(
            skada_estimator.fit, features, masked_labels, sample_domain=sample_domain
        )[0]
        skada_predict_seconds, skada_predictions = time_call(
            skada_estimator.predict, target, sample_domain=sample_domain[count:]
        )
        vda_fit_seconds = time_call(vda_estimator.fit, source, labels, target)[0]
        vda_predict_seconds, vda_predictions = time_call(vda_estimator.predict, target)
        skada_seconds = skada_fit_seconds + skada_predict_seconds
        vda_seconds = vda_fit_seconds + vda_predict_seconds
        times = f"{skada_seconds:.2f} | {vda_seconds:.2f} | {skada_seconds / vda_seconds:.1f}"
        scores = " | ".join(
            f"{100 * np.mean(predictions == labels):.1f}"
            for predictions in (skada_predictions, vda_predictions)
        )
        print(f"| {name} | {count:,} | {times} | {scores} |", flush=True)


def measure_fit(name: str, count: int) -> str:
    seconds = time_call(getattr(vda, name)().fit, *generate_domains(count))[0]
    return f"{seconds:.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"


def measure_scaling(names: list[str]) -> None:
    print("| Method | 25,000 a domain | 100,000 |\n|---|---|---|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in names or SCALING_METHODS:
            print(
                f"| {name} | {' | '.join(pool.map(measure_fit, [name] * 2, (25_000, 100_000)))} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["peers", "growth"])
    parser.add_argument("methods", nargs="*")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    (compare_with_skada if arguments.what == "peers" else measure_scaling)(arguments.methods)
