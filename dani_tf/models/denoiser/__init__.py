"""The denoising networks, with noise estimation and training data."""
