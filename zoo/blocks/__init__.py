"""The parts that the zoo's models are made of. They take (batch, height, width, channels) or (batch, length, width)."""

from zoo.blocks.attention import Attention
from zoo.blocks.conv import conv_norm, norm_relu_conv
from zoo.blocks.dense import DenseBlock
from zoo.blocks.layers import BatchNorm, Conv, freeze_norms
from zoo.blocks.residual import bottleneck
from zoo.blocks.transformer import FeedForward, PositionEmbedding, TransformerBlock

__all__ = [
    "Attention",
    "BatchNorm",
    "Conv",
    "DenseBlock",
    "FeedForward",
    "PositionEmbedding",
    "TransformerBlock",
    "bottleneck",
    "conv_norm",
    "freeze_norms",
    "norm_relu_conv",
]
