"""Compare the label-free score's ranking of saved detectors with their ranking by AP50.

    python tools/benchmarks/label_free_ranking.py TARGET TEST MODEL MODEL MODEL...

The score reads only the images of TARGET, and every MODEL is in its ensemble. AP50 is on the
labelled TEST, over the classes of the first MODEL.
"""

import argparse

import numpy as np
from scipy.stats import spearmanr

from vda.data.classes import select_classes
from vda.data.formats import locate_dataset, read_labelled, read_unlabelled
from vda.detection.detectors import load_detector
from vda.detection.pseudo_labels.rounds import predict_dataset
from vda.detection.pseudo_labels.target_views import VIEW_IMAGE_COUNT, predict_target_views
from vda.detection.pseudo_labels.tta import convert_predictions_to_dataset
from vda.detection.transfer.label_free_score import compute_label_free_scores
from vda.evaluation.coco_ap import match_detections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("test")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--test-images", type=int, default=1000)
    arguments = parser.parse_args()

    classes = load_detector(arguments.models[0]).classes
    target = read_unlabelled(locate_dataset(arguments.target)).subsample(VIEW_IMAGE_COUNT)
    test = select_classes(read_labelled(locate_dataset(arguments.test)), classes)
    test = test.subsample(arguments.test_images)
    views, ap50s = {}, []
    for model in arguments.models:
        detector = load_detector(model)
        detector.set_active_classes(classes)
        views[model] = [predict_target_views(detector, target)]
        predictions = predict_dataset(detector, test, classes, progress_title="detecting")
        detections = convert_predictions_to_dataset(test, classes, predictions)
        matches = [match_detections(test, detections, name) for name in classes]
        ap50s.append(100 * np.mean([match.compute_precisions()[0] for match in matches]))

    scores_by_model = compute_label_free_scores(views, arguments.models, target, classes)
    scores = [score[0] if score else np.nan for score in scores_by_model.values()]
    print("| Model | AP50 | Label-free score |\n|---|---|---|")
    for model, ap50, score in zip(arguments.models, ap50s, scores, strict=True):
        print(f"| {model} | {ap50:.1f} | {score:.1f} |")
    print(f"Spearman's correlation: {spearmanr(scores, ap50s).statistic:.2f}")
    print(f"AP50 lost by the first choice: {max(ap50s) - ap50s[np.argmax(scores)]:.1f}")


if __name__ == "__main__":
    main()
