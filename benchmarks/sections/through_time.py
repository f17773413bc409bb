"""Long loops on TensorFlow."""

from collections.abc import Iterator

from benchmarks import sequences
from benchmarks.section import Part, section


@section("through-time")
def through_time() -> Iterator[Part]:
    """On TensorFlow: long sequences, replayed through time.

    Recurrent layers of width 128 with a linear head, on 32 sequences of 8 features, in float32. The step is that of
    `fit` with SGD, plainly and under `zoo.checkpoint(model)`. The peaks are the allocator's, in MiB beyond the batch
    itself. The two models take five steps in turn, and the times are the medians. The first of the two GRUs returns its
    whole sequence, which no plan can drop.
    """
    return sequences.parts(False, True)
