"""Rows of features, or images, in .npz and .mat files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vda.core.subsampling import subsample_uniformly
from vda.data.samples.base import LABEL_KEYS, Samples, find_key, require_finite
from vda.data.samples.labels import normalize_label
from vda.data.tone_mapping import SAMPLE_COUNT, fit_curve, get_encoding, take_sample
from vda.errors import UserError, convert_to_user_error

DATA_KEYS = "x", "features", "fts", "fea", "data", "images"
MAX_ARRAY_BYTES = 8_000_000_000
MAX_CALIBRATION_IMAGES = 256  # enough small images to cover an array's range of values
CHUNK_VALUE_COUNT = 4_000_000  # pixels converted at once, which bounds the float64 temporaries
CHANNEL_COUNTS = 1, 3


def read_npz(path: Path) -> Samples:
    """Return the samples in a NumPy archive, without unpickling anything."""
    with convert_to_user_error(
        path, "cannot read", Exception
    ):  # a damaged archive can raise almost anything
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
                raise ValueError(f"it unpacks to over {MAX_ARRAY_BYTES // 10**9} GB")
        with np.load(path) as stored:
            keys = DATA_KEYS + LABEL_KEYS if len(stored) > 1 else [*map(str.lower, stored)]
            arrays = {key: stored[key] if key.lower() in keys else None for key in stored}
    return _build_samples(path, arrays)


def read_mat(path: Path) -> Samples:
    """Return the samples in a MATLAB file of version 7.2 or earlier."""
    from scipy.io.matlab import loadmat

    with convert_to_user_error(path, "cannot read", Exception):
        content = loadmat(path)
    dense = {k: v.toarray() if hasattr(v, "toarray") else v for k, v in content.items()}
    return _build_samples(path, {k: v for k, v in dense.items() if not k.startswith("__")})


def _build_samples(path: Path, arrays: Mapping[str, Any]) -> Samples:
    keys = list(arrays)
    data_index, label_index = (find_key(path, keys, names) for names in (DATA_KEYS, LABEL_KEYS))
    if data_index is None and len(keys) != 1:
        raise UserError(f"{path}: has {', '.join(keys)}; expected one of {', '.join(DATA_KEYS)}")
    data = arrays[keys[data_index or 0]]
    if data.ndim < 2 or not data.size or data.dtype.kind not in "biuf":
        raise UserError(f"{path}: expected rows or images, not {data.shape} of {data.dtype}")
    labels = [""] * len(data)
    if label_index is not None:
        values = arrays[keys[label_index]].ravel()
        labels = [normalize_label(np.ravel(v)[0] if np.size(v) else "") for v in values]
        is_last_axis = len(data) != len(labels) == data.shape[-1]
        if is_last_axis and path.suffix.lower() == ".mat":  # MATLAB's convention, as in SVHN
            data = np.ascontiguousarray(np.moveaxis(data, -1, 0))
    if len(labels) != len(data):
        raise UserError(f"{path}: has {len(data)} samples, but {len(labels)} labels")
    names = [str(row) for row in range(len(data))]
    if data.ndim == 2:
        rows = require_finite(path, data.astype(float), "row", range(len(data)))
        return Samples(path, names, labels, rows)
    if data.ndim == 4 and data.shape[3] not in CHANNEL_COUNTS and data.shape[1] in CHANNEL_COUNTS:
        data = np.ascontiguousarray(np.moveaxis(data, 1, 3))
    if data.shape[3:] not in ((), (1,), (3,)):
        raise UserError(
            f"{path}: images must be (N, H, W), (N, H, W, 3) or (N, 3, H, W), not {data.shape}"
        )
    return Samples(path, names, labels, images=_convert_to_uint8(data))


def _convert_to_uint8(images: NDArray[Any]) -> NDArray[np.uint8]:
    """Map all `images` by one tone curve, unless their values are 8-bit ones already."""
    if images.dtype == np.uint8:
        return images
    if images.dtype == bool:
        return images * np.uint8(255)
    if images.min() >= 0 and 1 < images.max() <= 255:
        converted = images.astype(np.uint8)
        if np.array_equal(converted, images):
            return converted
    count = min(MAX_CALIBRATION_IMAGES, max(SAMPLE_COUNT, CHUNK_VALUE_COUNT // images[0].size))
    calibration_images = subsample_uniformly(
        images[..., 0] if images.shape[3:] == (1,) else images, count
    )
    curve = fit_curve([*map(take_sample, calibration_images)], get_encoding(images.dtype))
    chunks = np.array_split(images, min(len(images), 1 + images.size // CHUNK_VALUE_COUNT))
    return np.concatenate([np.rint(curve.apply(chunk)).astype(np.uint8) for chunk in chunks])
