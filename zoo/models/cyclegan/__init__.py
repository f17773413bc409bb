"""CycleGAN: its networks, the model that trains them, and the translation of large images."""
