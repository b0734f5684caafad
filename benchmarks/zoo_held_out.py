"""Ten architectures that were drawn after the zoo's tuning: `zoo.py --models` runs them."""

from zoo_models import DECODER, TEXT_ENCODER, floats, hf, images, text

_WIDE = {"hidden_size": 416, "num_attention_heads": 8, "intermediate_size": 1208}
_DECODER, _ENCODER = DECODER | _WIDE | {"vocab_size": 2503}, TEXT_ENCODER | _WIDE

MODELS = {
    "mistral": hf(
        "MistralForCausalLM", text(1, 709), **_DECODER, num_key_value_heads=2, sliding_window=190
    ),
    "phi": hf("PhiForCausalLM", text(5, 83), **_DECODER),
    "gpt-neox": hf("GPTNeoXForCausalLM", text(2, 277), **_DECODER, rotary_pct=0.5),
    "electra": hf("ElectraForMaskedLM", text(7, 59, True), **_ENCODER, embedding_size=136),
    "mpnet": hf("MPNetForSequenceClassification", text(3, 139, True), **_ENCODER),
    "swin": hf(
        "SwinForImageClassification",
        images(3, 168),
        image_size=168,
        embed_dim=72,
        depths=[2, 2],
        num_heads=[3, 6],
    ),
    "regnet": hf(
        "RegNetForImageClassification",
        images(5, 138),
        depths=[1, 2, 1],
        hidden_sizes=[72, 120, 216],
        groups_width=24,
    ),
    "mobilevit": hf(
        "MobileViTForImageClassification",
        images(3, 160),
        hidden_sizes=[72, 88, 104],
        neck_hidden_sizes=[16, 24, 40, 56, 72, 88, 328],
        expand_ratio=2.0,
        initializer_range=0.1,
    ),
    "hubert": hf(
        "HubertModel",
        {"input_values": floats(2, 30011)},
        **_WIDE,
        num_hidden_layers=1,
        conv_dim=[136] * 7,
        num_conv_pos_embeddings=38,
        num_conv_pos_embedding_groups=8,
        apply_spec_augment=False,
        layerdrop=0.0,
    ),
    "segformer": hf(
        "SegformerForSemanticSegmentation",
        images(2, 172),
        num_encoder_blocks=3,
        depths=[1, 1, 1],
        hidden_sizes=[40, 88, 168],
        num_attention_heads=[1, 2, 4],
        decoder_hidden_size=136,
        num_labels=19,
    ),
}
