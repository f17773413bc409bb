"""The keywords that every image classifier takes."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypedDict

from zoo.blocks import classifier
from zoo.blocks.layers import check_rate
from zoo.step.policy import Policy, check_policy, suggestion


class ImageOptions(TypedDict, total=False):
    """For editors and type checkers. `Options` has the meanings and the defaults."""

    checkpoint: Policy
    include_top: bool
    weights: str | os.PathLike[str] | None
    input_shape: Sequence[int | None] | None
    pooling: str | None
    pyramid: bool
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
    pyramid: bool = False  # return each stage's features, in a dict whose "Pn" has the image's side over 2ⁿ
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
        if options.pyramid and (options.include_top or options.pooling):
            raise ValueError("pyramid=True returns feature maps, so it needs include_top=False and no pooling.")
        return options

    def head(self, stages: Sequence[Any], dropout: float = 0, first: int = 2) -> Any:
        """The model's output, from those of its stages. The first one's side is the image's over `2**first`."""
        if self.pyramid:
            return {f"P{level}": classifier.widened(x, f"P{level}") for level, x in enumerate(stages, first)}
        return classifier.head(
            stages[-1], self.include_top, self.pooling, self.classes, self.classifier_activation, dropout
        )
