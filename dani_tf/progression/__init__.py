"""Progression models: regional volume change against age and diagnosis, and its uncertainty. No TensorFlow."""
