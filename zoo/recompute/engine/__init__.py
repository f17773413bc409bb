"""Running a plan: `sweep` drops a segment's activations, and `tiled` works on one window at a time."""
