"""The keywords that every image classifier takes."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypedDict

from zoo.blocks import classifier
from zoo.blocks.layers import check_rate
from zoo.recompute.planning.policy import Policy, check_policy, suggestion


class ImageOptions(TypedDict, total=False):
    """For editors and type checkers. `Options` has the meanings and the defaults."""

    checkpoint: Policy
    include_top: bool
    weights: str | os.PathLike[str] | None
    input_shape: Sequence[int | None] | None
    pooling: str | None
    classes: int
    classifier_activation: Any
    dropout: float
    norm_momentum: float
    name: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Those from `include_top` to `classifier_activation` mean what they do in `keras.applications`."""

    checkpoint: Policy = False
    include_top: bool = True
    weights: str | os.PathLike[str] | None = None
    input_shape: Sequence[int | None] | None = None
    pooling: str | None = None
    classes: int = 1000
    classifier_activation: Any = "softmax"
    dropout: float = 0.0
    norm_momentum: float = 0.9
    name: str

    @classmethod
    def of(cls, given: Mapping[str, Any], **defaults: Any) -> Self:
        """Check what was given before any time goes into building."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in given:
            if name not in known:
                raise ValueError(f"{defaults['name']} has no option {name!r}.{suggestion(name, known)}")
        options = cls(**{**defaults, **given})
        check_policy(options.checkpoint)
        check_rate(options.dropout)
        return options

    def head(self, x: Any, dropout: float = 0) -> Any:
        return classifier.head(x, self.include_top, self.pooling, self.classes, self.classifier_activation, dropout)
