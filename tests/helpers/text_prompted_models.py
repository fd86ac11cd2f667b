"""Small text-prompted models with random weights, built and saved by transformers without vda."""

import string

import torch

from tests.helpers.zoo import MAX_SIZE, MIN_SIZE, initialize_unit_variance, make_noise_image

MODEL_TYPES = "owlv2", "owlvit", "grounding-dino", "mm-grounding-dino"
MAX_CAPTION_TOKENS = 24
ENCODER_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def build_owl_parts(model_type):
    """Return the config and processor of an OWL model whose tokens are single characters."""
    import transformers

    characters = "!" + string.ascii_lowercase + ".,-'?"
    tokens = [*characters, *(f"{character}</w>" for character in characters)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]  # the model pools at the highest id
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.CLIPTokenizer(
        vocab=vocabulary, merges=[], pad_token="!", model_max_length=16
    )
    prefix = "Owlv2" if model_type == "owlv2" else "OwlViT"
    image_processor = getattr(transformers, f"{prefix}ImageProcessor")(
        size={"height": MIN_SIZE, "width": MIN_SIZE}
    )
    token_ids = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=ENCODER_SIZES | token_ids | {"vocab_size": len(tokens)},
        vision_config=ENCODER_SIZES | {"image_size": MIN_SIZE, "patch_size": 16},
        projection_dim=32,
    )
    return config, getattr(transformers, f"{prefix}Processor")(image_processor, tokenizer)


def build_grounding_dino_parts(model_type):
    """Return the config and processor of a Grounding DINO model that knows a few words."""
    import transformers

    tokens = [f"[unused{index}]" for index in range(1030)]
    words = ["person", "bus", "car", "red", "blue", "st", "dog", "##s", ",", "-", "'"]
    tokens[200 : 200 + len(words)] = words
    # The model hard-codes BERT's ids of these.
    special_ids = {"[PAD]": 0, "[UNK]": 100, "[CLS]": 101, "[SEP]": 102, "[MASK]": 103}
    for token, index in (special_ids | {".": 1012, "?": 1029}).items():
        tokens[index] = token
    tokenizer = transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})
    image_processor = transformers.GroundingDinoImageProcessor(
        size={"shortest_edge": MIN_SIZE, "longest_edge": MAX_SIZE}
    )
    backbone_config = transformers.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=3, out_indices=[2, 3, 4]
    )
    config = transformers.AutoConfig.for_model(
        model_type,
        backbone_config=backbone_config,
        text_config=transformers.BertConfig(**ENCODER_SIZES, vocab_size=len(tokens)),
        **{"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
        **{"d_model": 32, "num_queries": 40, "max_text_len": MAX_CAPTION_TOKENS},
    )
    return config, transformers.GroundingDinoProcessor(image_processor, tokenizer)


def create_text_prompted_model(model_type, directory):
    """Save a small `model_type` model and its processor in `directory`, and return `directory`."""
    import transformers

    is_owl = model_type.startswith("owl")
    config, processor = (build_owl_parts if is_owl else build_grounding_dino_parts)(model_type)
    inputs = processor(images=make_noise_image(), text=[["person", "car"]], return_tensors="pt")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForZeroShotObjectDetection.from_config(config)
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.weight.data.normal_()
        initialize_unit_variance(model, lambda model: model(**inputs))
    if model_type == "grounding-dino":  # its logits are unscaled dot products, which would saturate
        model.model.decoder.layer_norm.weight.data.fill_(0.2)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory
