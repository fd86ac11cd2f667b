"""Freezing the early stages of an arbitrary backbone, which a forward pass identifies."""

import torch
from torch import Tensor, nn

# Height and width. The 1:2 aspect ratio tells a feature map's spatial axes from its channels.
DUMMY_INPUT_SIZE = 64, 128


@torch.no_grad()
def freeze_early_stages(backbone: nn.Module, count: int) -> None:
    """Freeze the leading stages of `backbone` whose output stride is at most 2 ** `count`."""
    min_height, min_width = (side >> count for side in DUMMY_INPUT_SIZE)
    is_early: dict[nn.Module, bool] = {}

    def record_output_size(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor):
            # The layout is NCHW, or NHWC in some backbones.
            sizes = (output.shape[2:], output.shape[1:3]) if output.ndim == 4 else ()
            is_early[module] = any(
                width == 2 * height and height >= min_height and width >= min_width
                for height, width in sizes
            )

    hooks = [module.register_forward_hook(record_output_size) for module in backbone.modules()]
    was_training = backbone.training
    device = next(backbone.parameters()).device
    backbone.eval()(torch.zeros(1, 3, *DUMMY_INPUT_SIZE, device=device))
    backbone.train(was_training)
    for hook in hooks:
        hook.remove()

    stages = list(backbone.children())
    while stages:
        stage = stages.pop(0)
        if is_early.get(stage):
            stage.requires_grad_(False)
        elif stage not in is_early or isinstance(stage, nn.Sequential):
            stages = list(stage.children())  # descend into a container of stages
        else:
            return
