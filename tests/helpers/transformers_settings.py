"""Config settings for small RF-DETR, LW-DETR and DEIMv2 models."""

VIT_SETTINGS = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
VIT_SETTINGS |= {"patch_size": 16, "out_indices": [1, 2, 3]}
GROUP_DETR_SETTINGS = {"group_detr": 3, "c2f_num_blocks": 1, "decoder_cross_attention_heads": 4}

DEIMV2_SETTINGS = {"encoder_hidden_dim": 32, "encoder_ffn_dim": 32, "depth_mult": 0.34}
DEIMV2_SETTINGS |= {"decoder_in_channels": [32] * 3, "focal_loss_gamma": 1.5}
HGNET_SETTINGS = {
    "model_type": "hgnet_v2",
    "stem_channels": [3, 8, 8],
    "stage_in_channels": [8, 8, 16, 24],
    "stage_mid_channels": [8] * 4,
    "stage_out_channels": [8, 16, 24, 32],
    "hidden_sizes": [8, 16, 24, 32],
    "stage_num_blocks": [1] * 4,
    "stage_numb_of_layers": [1] * 4,
    "out_indices": [2, 3, 4],
}
DINOV3_SETTINGS = VIT_SETTINGS | {"model_type": "dinov3_vit", "intermediate_size": 32}
DINOV3_SETTINGS |= {"pos_embed_rescale": None}  # a random augmentation
# The encoder of DEIMv2's Atto, Femto and Pico.
LITE_ENCODER_SETTINGS = {
    "backbone_config": HGNET_SETTINGS | {"out_indices": [3]},
    "encoder_type": "lite",
    "encoder_in_channels": [24],
    "decoder_in_channels": [32] * 2,
    "feat_strides": [16, 32],
    "num_feature_levels": 2,
    "share_bbox_head": True,
    "use_gateway": False,
}

RF_DETR_BACKBONE_SETTINGS = VIT_SETTINGS | {
    "model_type": "rf_detr_dinov2",
    "num_windows": 2,
    "out_indices": [2, 3],
}
LW_DETR_BACKBONE_SETTINGS = VIT_SETTINGS | {
    "model_type": "lw_detr_vit",
    "num_windows": 4,
    "window_block_indices": [0],
}
MODEL_SETTINGS = {
    "rf_detr": GROUP_DETR_SETTINGS | {"backbone_config": RF_DETR_BACKBONE_SETTINGS},
    "lw_detr": GROUP_DETR_SETTINGS
    | {"backbone_config": LW_DETR_BACKBONE_SETTINGS, "projector_scale_factors": [2.0, 0.5]}
    | {"num_queries": 40},  # its processor reports 100 pairs of query and class
    "deimv2": DEIMV2_SETTINGS | {"backbone_config": HGNET_SETTINGS},
}
# The image processors' `size`, for models that take only a fixed one.
IMAGE_SIZES = {"rf_detr": {"height": 128, "width": 128}, "lw_detr": {"height": 96, "width": 160}}
