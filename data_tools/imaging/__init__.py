"""Images, their geometry, and the NumPy and SciPy numerics on them."""
