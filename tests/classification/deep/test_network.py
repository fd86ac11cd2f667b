"""The classification network."""

import torch

from vda.classification.deep.network import Backbone


def test_digits_backbone_is_invariant_to_inversion():
    backbone, images = Backbone("digits", 24, pretrained=False), torch.rand(2, 3, 24, 24)
    features = backbone(images)
    torch.testing.assert_close(backbone(1 - images), features, atol=1e-4, rtol=0)
    assert not torch.allclose(features[0], features[1], atol=1e-2)
