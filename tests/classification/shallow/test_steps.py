"""The steps' part of the saved model format."""

from vda.classification.shallow.steps import STEP_TYPES


def test_step_types_keep_stored_names_and_fields():
    stored_fields = {
        "Affine": "mean matrix",
        "Beside": "steps",
        "Centred": "mean length",
        "Chain": "steps",
        "Copies": "factors",
        "KernelFeatures": "centres gamma whitening",
        "Nearest": "points labels",
        "NearestMeans": "means labels weights",
        "Scaled": "mean deviation",
        "Softmax": "weights bias",
        "Tanh": "",
        "UnitLength": "",
        "Vote": "members says",
    }
    actual = {name: " ".join(step_type._fields) for name, step_type in STEP_TYPES.items()}
    assert actual.items() >= stored_fields.items()
