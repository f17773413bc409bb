"""Computing the attention matrix and the logits of anyone's model a few rows at a time. Start at `tiler.py`."""
