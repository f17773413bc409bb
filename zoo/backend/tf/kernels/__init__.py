"""The functions that the zoo's layers are written with, whose gradients keep less than the stock ones do."""

from zoo.backend.tf.kernels.channels import append, batch_norm, moments, rectify, rectify_part, scale_and_shift
from zoo.backend.tf.kernels.convolution import conv2d, upsample
from zoo.backend.tf.kernels.normalising import normalise
from zoo.backend.tf.kernels.pooling import max_pool, pools_by_itself
from zoo.backend.tf.kernels.sequences import (
    dropout_mask,
    dropout_mask_in_blocks,
    dropped_product,
    fused_attention,
    gelu,
    products,
    require_at_most,
    rows_of,
)
