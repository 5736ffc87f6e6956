"""From a volume change for each label to a displacement field that achieves it, the warped image and its ground truth.

`DeformableScan` is the entry point. The solver and the image model are in TensorFlow, so that `simulate`, `atrophy` and
the SavedModel run the same code. The composite transform and the ground truth are in NumPy.
"""
