"""The TensorFlow numerics that the solver and the networks share.

Volumes end in the axes (slice, row, column). Vectors have their three components first, in that order and in voxels:

- a dense field is (batch, 3, slice, row, column);
- a field at the points of a `MaskIndex`, or a list of coordinates, is (3, point).

A velocity points forward in time. A displacement points from each output voxel to its source in the input.
"""
