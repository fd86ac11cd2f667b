"""Boosting for transfer learning."""

from typing import Any

import numpy as np

from vda.classification.shallow.base import Adapter, DomainData
from vda.classification.shallow.classifiers import StepClassifier, convert_to_step
from vda.classification.shallow.steps import Vote

# A voting weight is finite and positive only for an error strictly between 0 and 0.5.
MIN_ERROR, MAX_ERROR = 0.01, 0.49


class TrAdaBoost(Adapter):
    """Transfer AdaBoost (Dai et al. 2007). Needs target labels.

    Each round lowers the weights of misclassified source rows and raises those of misclassified
    target rows. The classifiers of the second half of the rounds vote.

    Departures: it supports any number of classes, and it clips the target error to [0.01, 0.49]
    where the paper stops boosting.

    Parameters
    ----------
    n_rounds : int, default=10
        Number of boosting rounds.
    classifier : estimator, default=None
        Base classifier, which must support `sample_weight`. None means logistic regression.
    """

    needs_target_labels = True

    def __init__(self, n_rounds: int = 10, classifier: Any = None) -> None:
        self.n_rounds = n_rounds
        self.classifier = classifier

    def _fit(self, data: DomainData) -> None:
        source_count = len(data.source)
        source_rows, target_rows = slice(source_count), slice(source_count, None)
        features = np.vstack([data.source, data.target[data.is_labelled]])
        labels = np.r_[data.labels, data.target_labels[data.is_labelled]]
        weights = np.ones(len(features))
        if data.sample_weight is not None:
            weights[source_rows] = data.sample_weight / data.sample_weight.mean()
        source_decay = 1 / (1 + np.sqrt(2 * np.log(source_count) / self.n_rounds))  # beta

        members, voting_weights = [], []
        for _ in range(self.n_rounds):
            classifier = self._train_base_classifier(features, labels, weights / weights.mean())
            is_error = classifier.predict(features) != labels
            target_error = np.average(is_error[target_rows], weights=weights[target_rows])
            target_error = np.clip(target_error, MIN_ERROR, MAX_ERROR)
            voting_weight = np.log((1 - target_error) / target_error)
            weights[source_rows] *= source_decay ** is_error[source_rows]
            weights[target_rows] *= np.exp(voting_weight * is_error[target_rows])
            members.append(convert_to_step(classifier))
            voting_weights.append(voting_weight)

        first_voter = self.n_rounds // 2
        vote = Vote(members[first_voter:], np.array(voting_weights[first_voter:]))
        self.classifier_ = StepClassifier(vote, data.class_count)
