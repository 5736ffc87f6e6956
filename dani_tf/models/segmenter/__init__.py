"""The segmentation network, with its training data and inference."""
