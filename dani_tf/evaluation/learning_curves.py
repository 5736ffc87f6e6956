"""The validation losses of a run of slice models, read back from its TensorBoard logs."""

from pathlib import Path
from typing import Any

import pandas as pd

_TAG_PREFIX = "validation/"


def read_validation_curves(run_directory: Path) -> list[dict[str, Any]]:
    """Return a row of `loss`, `step` and `value` for each validation, averaged over the slice models."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    rows = []
    for log_directory in sorted(run_directory.glob("logs/slice_*")):
        events = EventAccumulator(str(log_directory), {"tensors": 0}).Reload()
        rows += [
            {
                "loss": tag.removeprefix(_TAG_PREFIX),
                "step": event.step,
                "value": float(make_ndarray(event.tensor_proto)),
            }
            for tag in events.Tags()["tensors"]
            if tag.startswith(_TAG_PREFIX)
            for event in events.Tensors(tag)
        ]
    if not rows:
        return []
    return pd.DataFrame(rows).groupby(["loss", "step"], as_index=False).mean().to_dict("records")
