"""Registry of the shallow estimators, keyed by the value of `vda classify --method`."""

from vda import classification as estimators
from vda.classification.shallow.base import Adapter

METHODS: dict[str, type[Adapter]] = {
    "none": estimators.SourceOnly,
    "domain_classifier": estimators.DomainClassifier,
    "kliep": estimators.KLIEP,
    "kmm": estimators.KMM,
    "rulsif": estimators.RuLSIF,
    "tradaboost": estimators.TrAdaBoost,
    "landmarks": estimators.Landmarks,
    "sa": estimators.SubspaceAlignment,
    "coral": estimators.CORAL,
    "gfs": estimators.GFS,
    "gfk": estimators.GFK,
    "tca": estimators.TCA,
    "jda": estimators.JDA,
    "tjm": estimators.TJM,
    "msda": estimators.MSDA,
    "artl": estimators.ARTL,
    "ot": estimators.ExactTransport,
    "entropic_ot": estimators.EntropicTransport,
    "class_ot": estimators.ClassTransport,
    "feature_augmentation": estimators.FeatureAugmentation,
    "a_svm": estimators.ASVM,
    "pmt_svm": estimators.PMTSVM,
    "dasvm": estimators.DASVM,
    "mmdt": estimators.MMDT,
    "dscm": estimators.DSCM,
    "prediction_adaptation": estimators.PredictionAdaptation,
    "dam": estimators.DomainAdaptationMachine,
    "rank_of_domain": estimators.RankOfDomain,
    "dama": estimators.DAMA,
    "hfa": estimators.HFA,
}
