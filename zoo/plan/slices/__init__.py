"""Planning slices of the batch, on a whole training step whose gradients have been taken.

To this planner a weight's gradient, a batch norm's mean and a metric are all the same thing: a sum over the batch. So
it needs no knowledge of layers or losses, but only of how each operation treats each axis.
"""
