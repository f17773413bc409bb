"""What the engine says when it cannot do what was asked."""


class NotReplayableError(ValueError):
    """This code cannot be recomputed exactly."""

    ag_pass_through = True  # otherwise AutoGraph gives the error another class on its way out of a tf.function


class KeptLayerWarning(UserWarning):
    """Activations are kept although a policy asks for recomputation. The results are still exact."""


def refusal(name: str, reason: str) -> NotReplayableError:
    return NotReplayableError(
        f"Cannot recompute {name!r} exactly: it {reason}. Change that, or leave it outside the recomputed part."
    )
