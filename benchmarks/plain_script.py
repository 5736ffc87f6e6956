"""A baseline for the commands: python benchmarks/plain_script.py T1 OUT COUNT

It imports TensorFlow, reads a head, warps it COUNT times with SciPy's linear interpolation, and saves those files.
"""

import sys

import nibabel as nib
import numpy as np
import tensorflow  # noqa: F401
from scipy import ndimage

image = nib.load(sys.argv[1])
voxels = image.get_fdata(dtype=np.float32)
if warp_count := int(sys.argv[3]):
    coordinates = np.indices(voxels.shape, np.float32)
    displacement = np.sin(coordinates / 20)
    for index in range(warp_count):
        warped = ndimage.map_coordinates(voxels, coordinates + 0.1 * (index + 1) * displacement, order=1)
        nib.save(nib.Nifti1Image(warped, image.affine), f"{sys.argv[2]}/plain_{index}.nii.gz")
