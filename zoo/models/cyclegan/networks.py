"""CycleGAN (Zhu et al. 2017, arXiv:1703.10593): its two networks, and the model that trains two of each."""

from collections.abc import Sequence

import keras
from keras import layers

from zoo import checkpointing
from zoo.blocks.instance import CropLike, instance_relu, padded_conv, up_conv
from zoo.blocks.layers import check_rate
from zoo.blocks.residual import reflected
from zoo.models.cyclegan.model import CycleGAN
from zoo.models.registry import register
from zoo.step.policy import Policy, check_policy
from zoo.units import check_count

Shape = Sequence[int | None]
SMALLEST_IMAGE = 5  # the residual blocks need 2 pixels to reflect
SMALLEST_JUDGED = 24  # which gives one patch


@register
def cyclegan_generator(
    *,
    checkpoint: Policy = False,
    input_shape: Shape = (None, None, 3),
    channels: int | None = None,
    filters: int = 64,
    depth: int = 9,
    dropout: float = 0.0,
    name: str = "cyclegan_generator",
) -> keras.Model:
    """The ResNet generator, from images in [-1, 1] to images of the same size and range.

    Args:
        channels: Of the output. By default, the input's.
        filters: Of the first convolution. The residual blocks have four times as many.
        depth: Residual blocks. The paper has 6 for images of 128×128, and 9 for larger ones.

    >>> cyclegan_generator().count_params()
    11378179
    """
    check_policy(checkpoint)
    _check_counts(filters=filters, depth=depth, channels=1 if channels is None else channels)
    images = _input(input_shape, SMALLEST_IMAGE)
    x = instance_relu(padded_conv(images, filters, 7, "stem", reflect=True), "stem")
    for stage in (1, 2):
        x = instance_relu(padded_conv(x, filters * 2**stage, 3, f"down{stage}", stride=2), f"down{stage}")
    for block in range(1, depth + 1):  # (height / 4, width / 4, 4 * filters)
        x = reflected(x, f"block{block}", check_rate(dropout))
    for stage in (1, 2):
        x = instance_relu(up_conv(x, filters * 2 ** (2 - stage), f"up{stage}"), f"up{stage}")
    x = padded_conv(x, channels or images.shape[-1], 7, "head", reflect=True)
    x = CropLike(name="head_crop")(x, images)  # each side has been rounded up to a multiple of 4
    outputs = layers.Activation("tanh", dtype=_output_dtype(), name="head_tanh")(x)
    return checkpointing.checkpoint(keras.Model(images, outputs, name=name), checkpoint)


@register
def cyclegan_discriminator(
    *,
    checkpoint: Policy = False,
    input_shape: Shape = (None, None, 3),
    filters: int = 64,
    name: str = "cyclegan_discriminator",
) -> keras.Model:
    """The PatchGAN, which scores overlapping patches of 70×70 pixels: 1 for real, and 0 for generated.

    >>> cyclegan_discriminator(input_shape=(256, 256, 3)).output_shape
    (None, 30, 30, 1)
    """
    check_policy(checkpoint)
    _check_counts(filters=filters)
    images = _input(input_shape, SMALLEST_JUDGED)
    x = layers.ReLU(negative_slope=0.2, name="stage1_relu")(padded_conv(images, filters, 4, "stage1", stride=2))
    for stage, stride in ((2, 2), (3, 2), (4, 1)):
        x = padded_conv(x, filters * 2 ** (stage - 1), 4, f"stage{stage}", stride)
        x = instance_relu(x, f"stage{stage}", slope=0.2)
    scores = layers.Activation(None, dtype=_output_dtype(), name="scores")(padded_conv(x, 1, 4, "head"))
    return checkpointing.checkpoint(keras.Model(images, scores, name=name), checkpoint)


@register
def cyclegan(
    *,
    checkpoint: Policy = False,
    input_shape: Shape = (None, None, 3),
    filters: int = 64,
    depth: int = 9,
    dropout: float = 0.0,
    lambda_cycle: float = 10.0,
    lambda_identity: float = 0.5,
    pool_size: int = 50,
    name: str = "cyclegan",
) -> keras.Model:
    """Two generators and two discriminators as a `CycleGAN`, compiled with the paper's optimizer and schedule.

    >>> gan = cyclegan(filters=4, depth=1)
    >>> horses, zebras = keras.random.uniform((2, 1, 32, 32, 3), -1, 1)
    >>> sorted(gan.fit(horses, zebras, batch_size=1, verbose=0).history)[:2]
    ['adversarial_loss', 'cycle_loss']
    """
    check_policy(checkpoint)
    ab, ba = [
        cyclegan_generator(input_shape=input_shape, filters=filters, depth=depth, dropout=dropout, name=own)
        for own in ("generator_ab", "generator_ba")
    ]
    a, b = [
        cyclegan_discriminator(input_shape=input_shape, filters=filters, name=own)
        for own in ("discriminator_a", "discriminator_b")
    ]
    model = CycleGAN(ab, ba, a, b, lambda_cycle, lambda_identity, pool_size, name=name)
    model.compile()
    return checkpointing.checkpoint(model, checkpoint)


def _input(shape: Shape, smallest: int) -> keras.KerasTensor:
    if len(shape) != 3 or shape[-1] is None or any(side is not None and side < smallest for side in shape[:2]):
        raise ValueError(
            f"input_shape must be (height, width, channels), with sides of None or at least {smallest}, not {shape}."
        )
    return keras.Input(tuple(shape), name="images")


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        check_count(name, count)


def _output_dtype() -> str:
    return keras.config.dtype_policy().variable_dtype
