"""Augmentations of anatomy and acquisition for training the segmenter."""
