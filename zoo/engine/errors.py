"""What the engine says when it cannot do what was asked."""

import re


class NotReplayableError(ValueError):
    """This code cannot be recomputed exactly."""

    ag_pass_through = True  # otherwise AutoGraph gives the error another class on its way out of a tf.function


class KeptLayerWarning(UserWarning):
    """Activations are kept although a policy asks for recomputation. The results are still exact."""


class UnknownCostError(ValueError):
    """A layer's code failed when it was traced to learn what it costs."""

    def __init__(self, layer: str, cause: Exception) -> None:
        lines = map(str.strip, re.sub(r"\x1b\[\dm", "", str(cause)).splitlines())  # Keras adds a line, and bold type
        said = next((line for line in lines if line and not line.startswith("Exception encountered")), "")
        self.layer, self.reason = layer, f"tracing {layer!r} raised {type(cause).__name__}: {said}"
        super().__init__(f"Cannot tell how much memory this model needs, since {self.reason}")


def refusal(name: str, reason: str) -> NotReplayableError:
    return NotReplayableError(
        f"Cannot recompute {name!r} exactly: it {reason}. Change that, or leave it outside the recomputed part."
    )
