"""A part of distilgpt2, for tests that need its tokenizer, its vocabulary and trained weights, but not its size."""

DISTILGPT2 = "hf://distilbert/distilgpt2"
_WIDTH = 64  # of one head


def small_distilgpt2():
    """Its first block and its first head, as a `CausalLM` with the real preprocessor."""
    import keras_hub

    real = keras_hub.models.CausalLM.from_preset(DISTILGPT2)
    backbone = keras_hub.models.GPT2Backbone(real.backbone.vocabulary_size, 1, 1, _WIDTH, 4 * _WIDTH)
    for layer in backbone.layers:
        for own, whole in zip(
            layer.weights, real.backbone.get_layer(layer.name).weights if layer.weights else (), strict=True
        ):
            own.assign(whole.numpy()[tuple(map(slice, own.shape))])
    return keras_hub.models.GPT2CausalLM(backbone, real.preprocessor)
