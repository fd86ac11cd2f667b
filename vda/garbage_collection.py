"""The garbage collector's settings in processes that vda owns."""

import atexit
import gc

FULL_COLLECTION_THRESHOLD = 100  # ten times CPython's default for the oldest generation


def reduce_full_garbage_collections() -> None:
    """Avoid traversing torch's objects, which takes a second at start-up and another at exit.

    The young generations keep their thresholds, so a reference cycle frees its tensors as before.
    """
    young_threshold, middle_threshold, _ = gc.get_threshold()
    gc.set_threshold(young_threshold, middle_threshold, FULL_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)
