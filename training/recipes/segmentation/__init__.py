"""`zoo train segmentation`."""
