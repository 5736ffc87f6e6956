"""The result of registering two visits of one subject. `dani_tf.morphometry` supplies the registration."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from data_tools.anatomy.regional_volumes import LONGITUDINAL, RegionalVolumes
from data_tools.imaging.transforms import AffineTransform
from data_tools.preprocessing.normalisation import PreparedScan
from data_tools.preprocessing.reference_space import ReferenceSpace


@dataclass(frozen=True, eq=False)
class VisitChange:
    """The change from a reference visit to another visit.

    Attributes:
        transform: From the reference scan to the other. It aligns the skulls and preserves the atrophy, which
            registering each visit to the template would partly scale away.
        log_changes: (256,), by label, log(the other visit's volume / the reference's).
    """

    transform: AffineTransform
    log_changes: np.ndarray

    def apply_to_volumes(self, reference: RegionalVolumes) -> RegionalVolumes:
        """Return the other visit's longitudinal volumes, with the invalid regions of the `reference` volumes."""
        return replace(reference.scale_labels(np.exp(self.log_changes)), source=LONGITUDINAL)


# Takes the reference visit and then the other. Raises `DaniError` if they cannot be compared.
CompareVisits = Callable[[ReferenceSpace, PreparedScan, PreparedScan], VisitChange]
