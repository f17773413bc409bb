"""The meter: what a training step costs, whether recomputation changed it, and the largest batch that fits."""
