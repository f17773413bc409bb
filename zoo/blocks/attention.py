"""Multi-head self-attention (Vaswani et al. 2017, arXiv:1706.03762), in memory linear in the length if asked."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from zoo.backend import kernels, windows
from zoo.blocks.layers import Dense, check_rate
from zoo.engine.replay import Tensors
from zoo.engine.rowwise import RowCost, RowWise, Stage, row_axis
from zoo.engine.tiled import KEY, ORIGIN
from zoo.plan.trace import work
from zoo.units import check_count


@keras.saving.register_keras_serializable("zoo")
class Attention(RowWise):
    """Self-attention. Under "memory" or a tight budget, the length × length matrix exists in neither pass.

    Positions where `mask` is false are not attended to. With no position left, all of them are, so there is no NaN.

    >>> Attention(heads=2)(ops.ones((3, 5, 8)), mask=ops.ones((3, 5), "bool")).shape
    TensorShape([3, 5, 8])
    """

    def __init__(
        self, heads: int, dropout: float = 0.0, causal: bool = False, seed: int | None = None, **kwargs: Any
    ) -> None:
        heads = check_count("heads", heads)
        super().__init__(**kwargs)
        self.heads, self.dropout, self.causal, self.seed = heads, check_rate(dropout), causal, seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def build(self, input_shape: tuple[int, ...]) -> None:
        width = input_shape[-1]
        if width % self.heads:
            raise ValueError(f"A width of {width} cannot be divided among {self.heads} heads.")
        self.query, self.key, self.value, self.merge = (
            Dense.built_for(width, width, f"{self.name}_{part}", self.dtype_policy)
            for part in ("query", "key", "value", "merge")
        )

    def context(self, x: Any, mask: Any, training: bool | None) -> Tensors:
        context = {"keys": self._by_head(self.key(x)), "values": self._by_head(self.value(x))}
        if mask is not None:
            context["mask"] = mask
        if training and self.dropout:
            context["seed"] = self.seed_generator.next()
        return context

    def stages(self) -> Sequence[Stage]:
        return self._project, self._compare, self._mix, self._merge

    def _project(self, carry: Tensors) -> Tensors:
        return {**carry, KEY: self.query(carry[KEY])}

    def _compare(self, carry: Tensors) -> Tensors:
        carry = dict(carry)
        queries, keys = self._by_head(carry[KEY]), carry.pop("keys")
        if "seed" in carry or not (fused := kernels.fused_attention(queries, keys)):  # it would draw other masks
            return {**carry, KEY: kernels.products(queries * queries.shape[-1] ** -0.5, keys)}
        is_only_causal = self.causal and not carry.keys() & {"mask", ORIGIN}
        allowed = None if is_only_causal else self._allowed(carry, queries.shape[2], keys.shape[2])
        values = carry.pop("values")
        return {**carry, KEY: fused(queries, keys, values, allowed, is_only_causal)}

    def _allowed(self, carry: Tensors, rows: Any, length: Any) -> Any:
        """Which keys each row may attend to; None for all."""
        allowed = carry["mask"][:, None, None, :] if "mask" in carry else None
        if not self.causal:
            return allowed
        earlier = ops.arange(length) <= ops.arange(rows)[:, None] + (carry[ORIGIN][0] if ORIGIN in carry else 0)
        return earlier if allowed is None else allowed & earlier

    def _mix(self, carry: Tensors) -> Tensors:
        if "values" not in carry:  # the fused kernel has mixed them
            return carry
        carry = dict(carry)
        scores, values = carry[KEY], carry.pop("values")  # (batch, heads, rows, length), (batch, heads, length, depth)
        origin = carry[ORIGIN][0] if ORIGIN in carry else None
        allowed = self._allowed(carry, *windows.sizes(scores)[2:])
        if allowed is not None:  # finite, so that a row with nothing allowed stays finite
            scores += ops.cast(~allowed, scores.dtype) * (-3e4 if self.compute_dtype == "float16" else -1e9)
        weights = ops.softmax(scores)
        if "seed" not in carry:
            return {**carry, KEY: ops.matmul(weights, values)}
        dropout_mask = self._dropout_mask(carry.pop("seed"), windows.sizes(scores), origin)
        return {**carry, KEY: kernels.dropped_product(weights, dropout_mask, values) * (1 / (1 - self.dropout))}

    def _merge(self, carry: Tensors) -> Tensors:
        batch, heads, rows, depth = windows.sizes(carry[KEY])
        joined = ops.reshape(ops.transpose(carry[KEY], (0, 2, 1, 3)), (batch, rows, heads * depth))
        return {**carry, KEY: self.merge(joined)}

    def _by_head(self, x: Any) -> Any:
        batch, rows, width = windows.sizes(x)
        return ops.transpose(ops.reshape(x, (batch, rows, self.heads, width // self.heads)), (0, 2, 1, 3))

    def _dropout_mask(self, seed: Any, shape: Sequence[Any], origin: Any) -> Any:
        """Each block of rows has a mask of its own, which is the same whether they are drawn together or one by one."""
        batch, heads, _, length = shape
        axis = row_axis(length)
        block = (batch, heads, axis.tile, length)
        if origin is None:
            return kernels.dropout_mask_in_blocks(seed, axis.count, block, self.dropout)[:, :, :length]
        # The last window slides back to end at the border. Its first rows belong to the tile before, and are dropped.
        number = -(-origin // axis.tile)
        rows = ops.maximum(ops.arange(axis.tile) - (number * axis.tile - origin), 0)
        return kernels.rows_of(kernels.dropout_mask(seed, number, block, self.dropout), rows)

    def row_cost(self, length: int, width: int) -> RowCost:
        row, scores = width * self.value_bytes, self.heads * length * self.value_bytes
        return RowCost(
            context=2 * row,
            kept=2 * row + scores + (self.heads * length if self.dropout else 0),
            products=2 * row + scores,
            passing=2 * scores + 2 * row,
            heavy=work(4 * width * width + 2 * length * width, 5 * row + scores),
            cheap=work(0, 5 * row + (5 if self.dropout else 2) * scores),
        )

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("heads", "dropout", "causal", "seed")}
        return {**keras.Layer.get_config(self), **own}
