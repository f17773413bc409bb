"""The training step around a model: its description, its batch, and the memory that it leaves for activations."""
