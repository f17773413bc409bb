import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from training.data.sampler import Sampler, Share


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 3), st.integers(1, 2), st.integers(1, 3))
def test_processes_take_equal_steps_and_count_each_example_once(groups, processes, local, each):
    replicas, order = processes * local, np.arange(len(groups))
    shares = [Share(rank * local, local, replicas) for rank in range(processes)]
    batches = [Sampler(np.array(groups), each * replicas, share).in_order() for share in shares]
    assert len({tuple(len(chosen) for chosen, _ in own) for own in batches}) == 1
    assert sorted(index for own in batches for chosen, new in own for index in chosen[:new]) == list(order)


def test_an_accumulated_step_stays_in_its_epoch_and_resumes_in_place():
    def batches(step, count):
        stream = Sampler(np.zeros(6), 2).from_step(0, step, accumulate=2)
        return [(epoch, chosen.tolist()) for epoch, chosen in itertools.islice(stream, count)]

    whole = batches(0, 12)
    assert [epoch for epoch, _ in whole] == [0] * 4 + [1] * 4 + [2] * 4
    assert (whole[3], whole[7]) == (whole[0], whole[4])  # three batches, and the first again to fill the second step
    assert batches(3, 6) == whole[6:]
