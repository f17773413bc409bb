"""What every run does: build its trainer, take the steps, and write the run folder."""
