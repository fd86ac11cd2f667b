"""Loading any model for inference, including those that vda cannot train."""

from collections.abc import Sequence
from pathlib import Path

from vda.detection.detectors import load_detector
from vda.detection.predictor import Predictor
from vda.detection.predictors.text_prompted import is_text_prompted, load_text_prompted
from vda.engine.device import Precision
from vda.errors import UserError, refuse_url


def load_predictor(
    model: str | Path,
    device: str = "auto",
    precision: Precision = "auto",
    weights: str | Path = "",
    class_names: Sequence[str] = (),
    classes: Sequence[str] = (),
) -> Predictor:
    """Load a model for detection, tracking or teaching.

    Args:
        model: An ONNX file, a text-prompted model, or a name or path that `load_detector` accepts.
        device: A torch device name, or "auto".
        precision: The precision of `predict`. An ONNX file runs in the precision it was saved in.
        weights: A weights file, for torchvision and detectron2 models.
        class_names: Class names in output order, for a model that stores none.
        classes: The prompts of a text-prompted model. Other models ignore it.
    """
    if is_onnx_file(model):
        from vda.detection.predictors.onnx_loading import load_onnx_predictor  # a slow import

        refuse_url(model, "an ONNX file")
        if weights:
            raise UserError(f"{model}: an ONNX file contains its weights, so omit --weights")
        return load_onnx_predictor(Path(model).expanduser(), device, class_names)
    if is_text_prompted(model):
        if weights or class_names:
            raise UserError(
                f"{model}: is a text-prompted model, so omit --weights and --class-names, and "
                "name the objects to detect with --classes"
            )
        return load_text_prompted(model, classes, device, precision)
    return load_detector(model, device, precision, weights, class_names)


def is_onnx_file(model: str | Path) -> bool:
    """Return whether `model` names an ONNX file, which need not exist."""
    path = Path(model).expanduser()
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def require_trainable_model(model: str | Path) -> None:
    """Raise a UserError if `model` names a predictor that is not a `Detector`."""
    if is_onnx_file(model):
        kind, alternative = "an ONNX file", "Give the model that it was exported from, or let"
    elif is_text_prompted(model):
        kind, alternative = "a text-prompted model", "Let"
    else:
        return
    raise UserError(
        f"{model}: is {kind}, which vda can run but cannot train or export. {alternative} it "
        "teach another model: with `vda adapt --compact` or `--teacher`, or as "
        "ADAPT.SELF_TRAINING.OUTSIDE_LABELLER in training."
    )
