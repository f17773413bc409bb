"""Weights from elsewhere, and the preprocessing that they expect."""
