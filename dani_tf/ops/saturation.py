"""A soft upper limit, for NumPy arrays and for tensors. This module does not import TensorFlow."""

from types import ModuleType

import numpy as np


def saturate_change(change: np.ndarray, headroom: np.ndarray | float, xp: ModuleType = np) -> np.ndarray:
    """The identity up to `headroom` / 2, then a tanh that joins it smoothly and tends to `headroom`.

    `xp` is the array namespace of `change`.
    """
    half = headroom / 2
    # TensorFlow's own tanh has a custom gradient, of which a SavedModel would warn on every load.
    tanh = 2 / (1 + xp.exp(-2 * xp.maximum(change / half - 1, 0.0))) - 1
    return xp.minimum(change, half) + half * tanh
