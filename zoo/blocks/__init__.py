"""The parts that the zoo's models are made of. All take (batch, height, width, channels)."""

from zoo.blocks.conv import conv_norm, norm_relu_conv
from zoo.blocks.dense import DenseBlock
from zoo.blocks.layers import BatchNorm, Conv, freeze_norms
from zoo.blocks.residual import bottleneck

__all__ = ["BatchNorm", "Conv", "DenseBlock", "bottleneck", "conv_norm", "freeze_norms", "norm_relu_conv"]
