"""The mapping between class names and a network's class outputs, and resizing those outputs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vda.data.classes import deduplicate_classes, normalize_class_name, require_classes
from vda.errors import UserError

# The class name of each output, in the network's order. None is the background or an unused id.
OutputNames = tuple[str | None, ...]

# Names that denote no class, after `normalize_class_name`.
PLACEHOLDER_NAMES = {"", "n/a", "__background__", "_background_"}
UNKNOWN_CLASS_PREFIX = "LABEL_"  # as in transformers
# A new sigmoid output starts at a probability of 0.01 (Lin et al. 2017).
PRIOR_LOGIT = -4.595
NEW_OUTPUT = -1  # the source id of an output that `ClassLayer.remap_outputs` initializes


class ClassOutputs(nn.Module):
    """Maps a network's class outputs to the active classes.

    Outputs with the same name form a group, which is one class.

    Args:
        names: The class name of each output.
        active_classes: The classes to expose as `classes`; by default, all that are in `names`.
    """

    first_ids: Tensor  # (classes,) the first output of each class
    group_ids: Tensor  # (classes * group_size,) all outputs of each class, padded with its first
    group_padding: Tensor  # (classes, group_size) -inf where `group_ids` is padded, else 0
    inactive_ids: Tensor  # the background, unused ids and the outputs of inactive classes

    def __init__(self, names: OutputNames, active_classes: Sequence[str] = ()) -> None:
        super().__init__()
        self.names = names
        self.all_classes = deduplicate_classes(name for name in names if name is not None)
        if len(deduplicate_classes(active_classes)) < len(active_classes):
            raise UserError(f"two of these classes share a name: {', '.join(active_classes)}")
        indices = require_classes(active_classes or self.all_classes, self.all_classes, "the model")
        self.classes = tuple(self.all_classes[index] for index in indices)
        self.ids_by_class = find_output_ids(names, self.classes)
        self.group_size = max(map(len, self.ids_by_class), default=1)
        self.is_identity = self.ids_by_class == [[index] for index in range(len(names))]

        group_ids, group_padding = [], []
        for ids in self.ids_by_class:
            padding_count = self.group_size - len(ids)
            group_ids += ids + ids[:1] * padding_count
            group_padding.append([0.0] * len(ids) + [-math.inf] * padding_count)
        id_buffers = {
            "first_ids": [ids[0] for ids in self.ids_by_class],
            "group_ids": group_ids,
            "inactive_ids": sorted(set(range(len(names))).difference(group_ids)),
        }
        for name, ids in id_buffers.items():
            self.register_buffer(name, torch.tensor(ids, dtype=torch.int64), persistent=False)
        self.register_buffer("group_padding", torch.tensor(group_padding), persistent=False)

    def select_class_outputs(self, logits: Tensor) -> Tensor:
        """Map (..., outputs) sigmoid `logits` to (..., classes), by each group's maximum."""
        if self.is_identity:
            return logits
        if self.group_size == 1:
            return logits.index_select(-1, self.first_ids)
        return self._group_logits(logits).amax(-1)

    def select_softmax_logits(self, logits: Tensor) -> Tensor:
        """Map (..., outputs) softmax `logits` to (..., 1 + classes), background first.

        The probabilities within a group are summed. The background is the sum of all inactive
        outputs, so no loss suppresses a class that the labels omit.
        """
        background = logits.index_select(-1, self.inactive_ids).logsumexp(-1, keepdim=True)
        if self.group_size == 1:
            return torch.cat([background, self.select_class_outputs(logits)], -1)
        return torch.cat([background, self._group_logits(logits).logsumexp(-1)], -1)

    def select_deltas(self, deltas: Tensor, logits: Tensor) -> Tensor:
        """Map (N, R, outputs, 4) `deltas` to (N, R, classes, 4), by each group's top `logits`."""
        if self.group_size == 1:
            return deltas.index_select(2, self.first_ids)
        best_in_group = self._group_logits(logits).argmax(-1)
        group_offsets = torch.arange(len(self.classes), device=logits.device) * self.group_size
        output_ids = self.group_ids[best_in_group + group_offsets]
        return deltas.gather(2, output_ids[..., None].expand(-1, -1, -1, 4))

    def _group_logits(self, logits: Tensor) -> Tensor:
        """Map (..., outputs) `logits` to (..., classes, group_size), padded with -inf."""
        grouped = logits.index_select(-1, self.group_ids).unflatten(-1, self.group_padding.shape)
        return grouped + self.group_padding


def find_output_ids(names: OutputNames, classes: Sequence[str]) -> list[list[int]]:
    """Return, for each of `classes`, the indices of all `names` that match it."""
    ids_by_key: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if name is not None:
            ids_by_key.setdefault(normalize_class_name(name), []).append(index)
    return [ids_by_key.get(normalize_class_name(name), []) for name in classes]


def make_output_names(names: Sequence[str]) -> OutputNames:
    """Return `names` with each placeholder, such as "N/A", replaced by None."""
    return tuple(
        None if normalize_class_name(name) in PLACEHOLDER_NAMES else name for name in names
    )


def format_output_names(names: OutputNames) -> list[str]:
    """Return `names` for export, with each None replaced by the placeholder "N/A"."""
    return [name or "N/A" for name in names]


def assign_output_names(
    names: Sequence[str], count: int, source: object, first_id: int = 0
) -> OutputNames:
    """Return the names of `count` outputs.

    Args:
        names: Exactly `count` names, or none for the default `LABEL_n`.
        count: The number of outputs.
        source: The model or file to name in an error message.
        first_id: The n of the first default name.
    """
    if names and len(names) != count:
        message = f"{source}: has {count} classes, but {len(names)} names were given"
        if len(names) > count:
            message += """. Quote a name that contains a comma as in CSV: '"car, van",person'"""
        raise UserError(message)
    default_names = [f"{UNKNOWN_CLASS_PREFIX}{first_id + index}" for index in range(count)]
    return make_output_names(names or default_names)


class ClassLayer(NamedTuple):
    """A layer whose parameters' first axis runs over (anchor, class output, values)."""

    module: Any
    anchors_per_cell: int = 1
    extra_outputs: int = 0  # its output count minus the network's: -1 if it lacks the last one
    init_std: float = 0.01  # of new weights; detectron2's value for a classifier
    init_bias: float = 0.0
    first_is_objectness: bool = False  # if so, output 0 is preserved whatever the first class is

    def get_output_rows(self, output_id: int, output_count: int) -> list[Tensor]:
        """Return detached views of the parameters of one of the network's `output_count`."""
        shape = self.anchors_per_cell, output_count + self.extra_outputs, -1
        parameters = self.module.parameters(recurse=False)
        return [parameter.data.unflatten(0, shape)[:, output_id] for parameter in parameters]

    @torch.no_grad()
    def remap_outputs(self, source_ids: Sequence[int], old_count: int) -> None:
        """Resize the parameters in place.

        Args:
            source_ids: For each new output, the old output to copy, or `NEW_OUTPUT`.
            old_count: The network's number of outputs before the change.
        """
        # An extra last output, the padding entry of a label embedding, stays last.
        indices = torch.tensor([*source_ids, old_count][: len(source_ids) + self.extra_outputs])
        if self.first_is_objectness:
            indices[0] = 0
        is_new = indices == NEW_OUTPUT
        old_shape = self.anchors_per_cell, old_count + self.extra_outputs, -1
        for name, parameter in self.module.named_parameters(recurse=False):
            rows = parameter.unflatten(0, old_shape)[:, indices]
            if name == "bias":
                rows[:, is_new] = self.init_bias
            else:
                rows[:, is_new] = rows[:, is_new].normal_(0, self.init_std)
            # Assign to `data`, so that tied layers stay tied.
            parameter.data, parameter.grad = rows.flatten(0, 2), None
        if isinstance(self.module, nn.Embedding):
            self.module.padding_idx = len(indices) - 1
