"""One-vs-rest linear SVMs that are trained together with the unlabelled target rows."""

import numpy as np

from vda.classification.shallow.base import DomainData
from vda.classification.shallow.linear import LinearAdapter, encode_signs, fit_one_vs_rest_svm
from vda.classification.shallow.reweighting import compute_mean_matching_terms
from vda.classification.shallow.steps import Centred
from vda.core.kernel_features import compute_median_squared_distance
from vda.core.optimisation import solve_kernel_mean_matching
from vda.core.subspaces import FeatureMatrix

# Per cost and class. Each pass lowers the objective, so this only guards against solver tolerance.
MAX_SWITCHING_PASSES = 20


class TSVM(LinearAdapter):
    """Transductive SVM (Joachims 1999).

    Minimizes the SVM objective over the weights and over the labels of the unlabelled target rows,
    whose fraction of positives is that of the labelled rows. It alternates between fitting the SVM
    and switching a positive and a negative label whose slacks sum to more than 2. The cost of the
    unlabelled rows doubles after each round, up to `C_target`.

    Departures: each class has its own one-vs-rest problem, with a regularized bias. All profitable
    pairs are switched at once. Both signs have the same cost, which starts higher than the paper's.

    Parameters
    ----------
    C : float, default=1.0
        Hinge-loss weight of the labelled rows of both domains.
    C_target : float, default=1.0
        Final hinge-loss weight of the unlabelled target rows.
    n_rounds : int, default=5
        Number of costs, which are a factor of 2 apart.
    """

    max_rows = 20_000  # It fits up to 100 SVMs for each class.

    def __init__(self, C: float = 1.0, C_target: float = 1.0, n_rounds: int = 5) -> None:
        self.C = C
        self.C_target = C_target
        self.n_rounds = n_rounds

    def _fit_weights(self, data: DomainData) -> FeatureMatrix:
        self.preprocessing_ = Centred.from_features(data.source)
        labelled_rows, labels = data.stack_labelled_rows()
        features = self.preprocessing_(np.vstack([labelled_rows, data.target[~data.is_labelled]]))
        signs = encode_signs(labels, data.class_count)
        return np.array([self._fit_class(features, column) for column in signs.T]).T

    def _fit_class(self, features: FeatureMatrix, signs: FeatureMatrix) -> FeatureMatrix:
        """Return the (D,) weights for `features` (N, D), whose first rows have `signs` (L,)."""
        labelled, unlabelled = features[: len(signs)], features[len(signs) :]
        positive_count = round(np.mean(signs > 0) * len(unlabelled))

        def assign_signs(weights: FeatureMatrix) -> FeatureMatrix:
            """Return the signs that no switch improves: the highest scores are positive."""
            ranks = np.argsort(np.argsort(-unlabelled @ weights, kind="stable"))
            return np.where(ranks < positive_count, 1.0, -1.0)

        [weights] = fit_one_vs_rest_svm(labelled, signs[:, None], self.C).T
        target_signs = assign_signs(weights)
        for target_cost in self.C_target * 2.0 ** np.arange(1 - self.n_rounds, 1):
            costs = np.repeat([self.C, target_cost], [len(labelled), len(unlabelled)])
            for _ in range(MAX_SWITCHING_PASSES):
                [weights] = fit_one_vs_rest_svm(
                    features, np.c_[np.r_[signs, target_signs]], costs
                ).T
                previous_signs, target_signs = target_signs, assign_signs(weights)
                if np.array_equal(previous_signs, target_signs):
                    break
        return weights


class SelectiveTransferMachine(LinearAdapter):
    """Selective transfer machine (Chu, De la Torre and Cohn 2013).

    Minimizes |w|^2 / 2 + C sum_i s_i loss_i + matching Ns^2 MMD(s)^2 / 2, alternating between the
    SVM's weights w and the weights s of the Ns source rows. Unlike in `KMM`, a row with a high
    hinge loss is down-weighted too.

    Departures: the one-vs-rest SVMs share s, so a row's loss is their sum. The mean of s is exactly
    1 in each class. The SVMs are linear, with a regularized bias.

    Parameters
    ----------
    C : float, default=1.0
        Hinge-loss weight. A labelled target row has s = 1.
    matching : float, default=10.0
        Weight of the MMD term. The larger it is, the closer s is to kernel mean matching.
    gamma : float, default=None
        Coefficient of the MMD's RBF kernel. None means 1 / the median squared distance.
    max_weight : float, default=20.0
        Upper bound on s.
    n_rounds : int, default=3
        Number of alternations.

    Attributes
    ----------
    weights_ : ndarray of shape (n_source_rows,)
        s, in the row order of `X`.
    """

    max_rows = 20_000

    def __init__(
        self,
        C: float = 1.0,
        matching: float = 10.0,
        gamma: float | None = None,
        max_weight: float = 20.0,
        n_rounds: int = 3,
    ) -> None:
        self.C = C
        self.matching = matching
        self.gamma = gamma
        self.max_weight = max_weight
        self.n_rounds = n_rounds

    def _fit_weights(self, data: DomainData) -> FeatureMatrix:
        if not self.matching:
            raise ValueError(f"{type(self).__name__}: matching must be a positive number, got 0")
        self.preprocessing_ = Centred.from_features(data.source)
        labelled_rows, labels = data.stack_labelled_rows()
        features, signs = self.preprocessing_(labelled_rows), encode_signs(labels, data.class_count)
        gamma = self.gamma or 1 / compute_median_squared_distance(data.source, data.target)
        kernel, target_kernel_means = compute_mean_matching_terms(data, gamma)

        source_count = len(data.source)
        row_weights = np.ones(len(features))
        weights = fit_one_vs_rest_svm(features, signs, self.C)
        for _ in range(self.n_rounds):
            losses = (1 - signs * (features @ weights)).clip(0).sum(1)[:source_count]
            # The losses are linear in s, so they only shift the linear term of the MMD.
            shifted_means = target_kernel_means - self.C * losses / (self.matching * source_count)
            row_weights[:source_count] = solve_kernel_mean_matching(
                kernel, shifted_means, max(1, self.max_weight), groups=data.labels
            ).clip(0)
            weights = fit_one_vs_rest_svm(features, signs, self.C * row_weights)
        self.weights_ = self._restore_source_order(row_weights[:source_count])
        return weights
