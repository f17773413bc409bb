"""Running a segment's operations again when a gradient needs their results. Start with `segments`."""
