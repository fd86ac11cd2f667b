"""Adaptation of one-vs-rest linear SVMs. The bias is regularized like any other weight."""

import numpy as np

from vda.classification.shallow.base import UNLABELLED, DomainData
from vda.classification.shallow.linear import LinearAdapter, encode_signs, fit_one_vs_rest_svm
from vda.classification.shallow.steps import Centred
from vda.core.optimisation import fit_linear_svm, solve_svm_dual
from vda.core.subspaces import FeatureMatrix, normalize_rows


class ASVM(LinearAdapter):
    """Adaptive SVM (Yang et al. 2007). Needs target labels.

    Finds the smallest change to the source SVM that fits the target labels. With several
    `sources`, it starts from the mean of their SVMs.

    Parameters
    ----------
    C : float, default=1.0
        Hinge-loss weight of the source rows.
    C_target : float, default=1.0
        Hinge-loss weight of the labelled target rows.
    """

    needs_target_labels = True

    def __init__(self, C: float = 1.0, C_target: float = 1.0) -> None:
        self.C = C
        self.C_target = C_target

    def _fit_weights(self, data: DomainData) -> FeatureMatrix:
        self.preprocessing_ = Centred.from_features(data.source)
        source = self.preprocessing_(data.source)
        source_signs = encode_signs(data.labels, data.class_count)
        source_svms = [
            fit_one_vs_rest_svm(source[mask], source_signs[mask], self.C)
            for mask in data.source_masks
        ]
        self.prior_ = np.mean(source_svms, axis=0)
        target, target_signs = self._prepare_labelled_target(data)
        class_weights = [
            self._adapt_weights(prior, target * signs[:, None])
            for prior, signs in zip(self.prior_.T, target_signs.T, strict=True)
        ]
        return np.array(class_weights).T

    def _adapt_weights(self, prior: FeatureMatrix, signed_target: FeatureMatrix) -> FeatureMatrix:
        """Adapt one class's weights `prior` (D,) to target rows multiplied by their signs."""
        margins = 1 - signed_target @ prior
        return prior + fit_linear_svm(signed_target, margins, self.C_target)


class PMTSVM(ASVM):
    """Projective model transfer SVM (Aytar and Zisserman 2011). Needs target labels.

    An SVM on the target labels, with the extra penalty |w|^2 sin^2(theta). The angle theta to the
    source SVM is constrained to be acute.

    Parameters
    ----------
    C : float, default=1.0
        Hinge-loss weight of the source rows.
    C_target : float, default=10.0
        Hinge-loss weight of the labelled target rows.
    regularization : float, default=5.0
        Weight of the angle penalty.
    """

    def __init__(self, C: float = 1.0, C_target: float = 10.0, regularization: float = 5.0) -> None:
        super().__init__(C, C_target)
        self.regularization = regularization

    def _adapt_weights(self, prior: FeatureMatrix, signed_target: FeatureMatrix) -> FeatureMatrix:
        [prior_direction] = normalize_rows(prior[None])
        shrinkage = (1 + 2 * self.regularization) ** -0.5

        def shrink_orthogonal_part(vectors: FeatureMatrix) -> FeatureMatrix:
            """Apply the change of variables that turns the problem into a standard SVM."""
            projections = (vectors @ prior_direction)[..., None]
            return shrinkage * vectors + (1 - shrinkage) * projections * prior_direction

        # The last row is the hard constraint w . prior >= 0: margin 0, at infinite cost.
        features = np.vstack([shrink_orthogonal_part(signed_target), prior_direction])
        margins = np.append(np.ones(len(signed_target)), 0)
        costs = np.append(np.full(len(signed_target), self.C_target), np.inf)
        return shrink_orthogonal_part(fit_linear_svm(features, margins, costs))


class MMDT(LinearAdapter):
    """Max-margin domain transforms (Hoffman et al. 2013). Needs target labels.

    Alternates between fitting SVMs on both domains and fitting a linear map from the target to the
    source that minimizes their loss. If the domains have the same number of features, the map is
    regularized towards the identity instead of towards zero.

    Parameters
    ----------
    C : float, default=1.0
        Hinge-loss weight of the source rows.
    C_target : float, default=1.0
        Hinge-loss weight of the labelled target rows.
    n_rounds : int, default=2
        Number of alternations.
    """

    needs_target_labels = True
    needs_same_features = False

    def __init__(self, C: float = 1.0, C_target: float = 1.0, n_rounds: int = 2) -> None:
        self.C = C
        self.C_target = C_target
        self.n_rounds = n_rounds

    def _fit_weights(self, data: DomainData) -> FeatureMatrix:
        is_homogeneous = data.source.shape[1] == data.target.shape[1]
        source_preprocessing = Centred.from_features(data.source)
        self.preprocessing_ = (
            source_preprocessing if is_homogeneous else Centred.from_features(data.target)
        )
        source = source_preprocessing(data.source)
        target, target_signs = self._prepare_labelled_target(data)
        signs = np.vstack([encode_signs(data.labels, data.class_count), target_signs])
        costs = np.repeat([self.C, self.C_target], [len(source), len(target)])

        shape = target.shape[1], source.shape[1]
        initial_map = np.eye(*shape) if is_homogeneous else np.zeros(shape)
        self.transform_ = initial_map
        for _ in range(self.n_rounds):
            features = np.vstack([source, target @ self.transform_])
            self.hyperplanes_ = fit_one_vs_rest_svm(features, signs, costs)
            initial_scores = target @ initial_map @ self.hyperplanes_
            offset = self._fit_map_offset(target, target_signs, initial_scores)
            self.transform_ = initial_map + offset
        return self.transform_ @ self.hyperplanes_

    def _fit_map_offset(
        self, target: FeatureMatrix, signs: FeatureMatrix, initial_scores: FeatureMatrix
    ) -> FeatureMatrix:
        """Return the (Dt, Ds) offset from the initial map, with `hyperplanes_` fixed.

        This is an SVM over the map's entries, solved in the dual. Its training samples are the
        outer products of a target row and a hyperplane.
        """
        hyperplane_gram = self.hyperplanes_.T @ self.hyperplanes_

        def combine_rows(multipliers: FeatureMatrix) -> FeatureMatrix:
            return target.T @ (multipliers.reshape(signs.shape) * signs)

        def apply_gram_matrix(multipliers: FeatureMatrix) -> FeatureMatrix:
            return (signs * (target @ combine_rows(multipliers) @ hyperplane_gram)).ravel()

        margins = (1 - signs * initial_scores).ravel()
        solution = solve_svm_dual(apply_gram_matrix, margins, self.C_target)
        return combine_rows(solution) @ self.hyperplanes_.T


class DASVM(LinearAdapter):
    """Domain adaptation SVM (Bruzzone and Marconcini 2010).

    Each round adds the most confident target rows to the training set with pseudo-labels, removes
    the source rows furthest from the boundary, and drops any pseudo-label that has changed.

    Departures: each round moves a fixed fraction of every class, so training ends after
    `n_rounds`. Rows outside the margin are added too, and the costs are constant.

    Parameters
    ----------
    C : float, default=1.0
        Hinge-loss weight of every row.
    n_rounds : int, default=10
        Number of self-training rounds.
    """

    def __init__(self, C: float = 1.0, n_rounds: int = 10) -> None:
        self.C = C
        self.n_rounds = n_rounds

    def _fit_weights(self, data: DomainData) -> FeatureMatrix:
        self.preprocessing_ = Centred.from_features(data.source)
        features = self.preprocessing_(np.vstack([data.source, data.target]))
        labels = np.r_[data.labels, data.target_labels]  # UNLABELLED rows are not trained on.
        is_source = np.arange(len(features)) < len(data.source)
        is_unlabelled_target = labels == UNLABELLED
        source_quotas = np.ceil(np.bincount(data.labels) / self.n_rounds)
        target_quotas = np.ceil(source_quotas * is_unlabelled_target.sum() / len(data.source))

        def fit_training_set() -> FeatureMatrix:
            is_training = labels != UNLABELLED
            signs = encode_signs(labels[is_training], data.class_count)
            return fit_one_vs_rest_svm(features[is_training], signs, self.C)

        for _ in range(self.n_rounds):
            scores = features @ fit_training_set()
            predictions = scores.argmax(1)
            is_candidate = is_unlabelled_target & (labels == UNLABELLED)
            labels[is_unlabelled_target & (labels != predictions)] = UNLABELLED
            for label in range(data.class_count):
                ranking = np.argsort(-scores[:, label], kind="stable")
                candidates = ranking[(is_candidate & (predictions == label))[ranking]]
                added_rows = candidates[: int(target_quotas[label])]
                labels[added_rows] = label
                if len(added_rows):
                    source_rows = ranking[(is_source & (labels == label))[ranking]]
                    labels[source_rows[: int(source_quotas[label])]] = UNLABELLED
        return fit_training_set()
