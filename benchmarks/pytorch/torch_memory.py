"""The peak of PyTorch's allocator on a CPU, which only its profiler reports."""

import itertools
from collections.abc import Callable

import torch


def peak_bytes(step: Callable[[], object]) -> int:
    """The most that `step` adds to what was held before it."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
