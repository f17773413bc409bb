"""Labelled text, and batches of its tokens."""
