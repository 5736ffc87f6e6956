"""The parts of `speed.py`. Those whose names begin with `warm` import TensorFlow, and get a process of their own."""
