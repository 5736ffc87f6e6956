"""`prepare`: `prepare_cohort`, with the segmenter, the visit registration and the QC page of `dani_tf`."""

from dani_tf.models.segmenter.inference import HEAD_MODELS, get_segmenter_fingerprint
from dani_tf.morphometry.visits import compare_visits
from dani_tf.reports.quality import write_quality_page
from dani_tf.reports.quality_thumbnail import render_quality_thumbnail
from data_tools.cohort.cohort import Cohort
from data_tools.dataset.cache import PreparationBackend
from data_tools.dataset.outcome import Outcome
from data_tools.dataset.prepare import prepare_cohort
from data_tools.dataset.settings import PrepareSettings
from data_tools.io.files import PathLike


def prepare(cohort: Cohort, out: PathLike, settings: PrepareSettings | None = None) -> Outcome:
    """Align, strip and normalise a cohort's scans, split them by subject, and write the shards that `train` reads.

    Args:
        cohort: The scans, from `read_cohort`.
        out: The output directory. A second call recomputes only the results whose inputs changed.
        settings: By default, whole heads in one job.

    Returns:
        The outcome, whose `path` is the directory and whose `failures` are the scans that were excluded.

    Example:
        >>> data = prepare(read_cohort("cohort.csv"), "data").path
    """
    backend = PreparationBackend(HEAD_MODELS, get_segmenter_fingerprint(), compare_visits, render_quality_thumbnail)
    return prepare_cohort(cohort, out, settings or PrepareSettings(), backend, write_quality_page)
