"""The parts that the zoo's models are made of. They take (batch, height, width, channels) or (batch, length, width)."""

from zoo.backend.keras_private import batch_norms, sublayers
from zoo.blocks.attention import Attention
from zoo.blocks.conv import conv_norm, norm_relu_conv
from zoo.blocks.dense import DenseBlock
from zoo.blocks.instance import InstanceNorm, ReflectionPadding, instance_relu, padded_conv
from zoo.blocks.layers import BatchNorm, Conv, UpConv, freeze_norms
from zoo.blocks.residual import basic, bottleneck, reflected
from zoo.blocks.transformer import FeedForward, PositionEmbedding, TransformerBlock

__all__ = [
    "Attention",
    "BatchNorm",
    "Conv",
    "DenseBlock",
    "FeedForward",
    "InstanceNorm",
    "PositionEmbedding",
    "ReflectionPadding",
    "TransformerBlock",
    "UpConv",
    "basic",
    "batch_norms",
    "bottleneck",
    "conv_norm",
    "freeze_norms",
    "instance_relu",
    "norm_relu_conv",
    "padded_conv",
    "reflected",
    "sublayers",
]
