"""The parts of a study's metrics.json that do not depend on its task, and its tables."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from vda.engine.run_directory import RunDirectory
from vda.files import write_text
from vda.reporting.study_tables import (
    format_study_csv,
    format_study_latex,
    format_study_markdown,
    get_metric_names,
)
from vda.study.config import ORACLE, SOURCE_ONLY, BaseStudyConfig
from vda.study.directory import StudyDirectory

log = logging.getLogger(__name__)


class StudyResults:
    """Collects the comparison of a study's finished runs.

    Args:
        directory: The locked directory that holds the runs and receives the results.
        config: The study's settings.
        classes: The classes that every run has trained.
        data_problems: Warnings about the datasets.

    Attributes:
        runs: By row name, the run of each seed.
        rows: By row name, its entry in `metrics`.
        metrics: The content of metrics.json.
    """

    def __init__(
        self,
        directory: StudyDirectory,
        config: BaseStudyConfig,
        classes: Sequence[str],
        data_problems: Sequence[str],
    ) -> None:
        seeds = config.study.unique_seeds
        self.directory = directory
        self.runs: dict[str, list[RunDirectory]] = {}
        self.rows: dict[str, dict[str, Any]] = {}
        for row in config.list_rows():
            self.runs[row.name] = [directory.get_run_directory(row, seed) for seed in seeds]
            self.rows[row.name] = {"kind": row.kind, **_summarize_runs(self.runs[row.name])}
        self.metrics: dict[str, Any] = {
            "task": getattr(config, "task", "detection"),
            "seeds": seeds,
            "classes": list(classes),
            "test": None,
            "rows": self.rows,
            "label_free_ranking": [],
            "rank_agreement": None,
            "data_problems": list(data_problems),
        }

    def list_unsupervised_rows(self) -> list[str]:
        """Return the names of the rows that were trained without real labels."""
        return [name for name, row in self.rows.items() if row["kind"] in ("baseline", "method")]

    def list_displayed_rows(self) -> list[str]:
        """Return the baseline, the oracle, and the best method by label-free score, not by test."""
        names = *self.metrics["label_free_ranking"], *self.rows
        method_names = [name for name in names if name not in (SOURCE_ONLY, ORACLE)]
        return [name for name in (SOURCE_ONLY, *method_names[:1], ORACLE) if name in self.rows]

    def add_label_free_scores(self, scores: Mapping[str, list[float] | None]) -> None:
        """Record each row's `scores` by seed, or None if it has none, and rank the rows by them."""
        for name, seed_scores in scores.items():
            self.rows[name]["label_free"] = (
                {"mean": round(float(np.mean(seed_scores)), 2), "by_seed": seed_scores}
                if seed_scores
                else None
            )
        if any(scores.values()):
            self.metrics["label_free_ranking"] = sorted(
                self.list_unsupervised_rows(), key=lambda name: -np.mean(scores[name] or 0)
            )

    def add_test(self, name: str, image_count: int) -> None:
        """Record the test dataset `name`, whose metrics have been added to `rows`."""
        self.metrics["test"] = {"name": name, "images": image_count}
        ranked_rows = [self.rows[name] for name in self.metrics["label_free_ranking"]]
        metric_name = get_metric_names(self.metrics)[0]
        self.metrics["rank_agreement"] = _compute_rank_agreement(ranked_rows, metric_name)

    def write(self) -> None:
        """Write the tables, and then metrics.json, which marks the study as finished."""
        write_text(self.directory.table, format_study_markdown(self.metrics))
        write_text(self.directory.csv_table, format_study_csv(self.metrics))
        write_text(self.directory.latex_table, format_study_latex(self.metrics))
        self.directory.write_metrics(self.metrics)
        log.info("Wrote %s", self.directory.report)


def _summarize_runs(runs: Sequence[RunDirectory]) -> dict[str, Any]:
    """Aggregate the metrics.json files of one row's `runs`."""
    run_metrics = [run.read_metrics() for run in runs]
    mean_seconds = float(np.mean([metrics["training_seconds"] for metrics in run_metrics]))
    return {
        "runs": [str(run.path) for run in runs],
        "minutes": round(mean_seconds / 60, 1),
        "runtime": run_metrics[0]["runtime"],
    }


def _compute_rank_agreement(
    ranked_rows: list[dict[str, Any]], metric_name: str
) -> dict[str, Any] | None:
    """Compare the label-free ranking with `metric_name`. Return None if it is undefined.

    "regret" is the test score lost by choosing the first of `ranked_rows` instead of the best.
    """
    if len(ranked_rows) < 2:
        return None
    test_scores = np.concatenate([row[f"{metric_name}_by_seed"] for row in ranked_rows])
    label_free_scores = np.concatenate([row["label_free"]["by_seed"] for row in ranked_rows])
    if not (np.ptp(test_scores) and np.ptp(label_free_scores)):
        return None
    mean_test_scores = [row[metric_name]["mean"] for row in ranked_rows]
    return {
        "spearman": round(float(spearmanr(label_free_scores, test_scores).statistic), 2),
        "runs": len(test_scores),
        "regret": round(max(mean_test_scores) - mean_test_scores[0], 2),
    }
