"""Simulates one subject, in memory."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from dani_tf.deformation.spline import resample_spline
from dani_tf.models.ageing.forecast import Forecast
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.models.segmenter.inference import load_segmenter
from dani_tf.progression.model import Subject, VentricleMeasurement
from dani_tf.progression.normative_model import build_normative_model, get_sex_covariate
from dani_tf.progression.scenario import parse_diagnosis_name
from dani_tf.simulation.coregistered import CoregisteredImage, resolve_coregistered_paths
from dani_tf.simulation.measured_scans import ScanMeasurer
from dani_tf.simulation.request import InputScan, SimulationRequest, parse_covariates, resolve_model
from dani_tf.simulation.result import Simulation
from dani_tf.simulation.settings import SimulateSettings
from data_tools.anatomy.regional_volumes import COHORT_LABELS, CROSS_SECTIONAL
from data_tools.cohort.values import parse_age
from data_tools.errors import DaniError, require
from data_tools.io.files import PathLike
from data_tools.io.image_reader import ScanLike
from data_tools.phantom.rescan import Rescan
from data_tools.runtime.parallel import map_in_parallel


def preload_networks(model: AgeingModel) -> None:
    """Start loading the networks in the background, while the first scan is read and registered."""
    if not model.metadata.space.aligned:
        load_segmenter()
    model.preload_networks()


def run_request(model: AgeingModel, request: SimulationRequest, settings: SimulateSettings) -> Simulation:
    """Measure the subject's scans, estimate the rate factor, and forecast each scenario at each target age."""
    metadata = model.metadata
    space = metadata.space
    history, history_notes = _select_history(model, request, settings)
    source, label_notes = _select_volume_source(model, [request.latest, *history])
    measurer = ScanMeasurer(space, source, settings.label_scheme)
    baseline = measurer.measure_scan(request.latest)
    prepared = baseline.prepared
    baseline_ml = baseline.volumes.to_dict(space.get_regions(source))
    coregistered_images = {
        name: CoregisteredImage.read_image(path, prepared.scan, prepared.labels > 0)
        for name, path in resolve_coregistered_paths(settings.also).items()
    }
    notes = [*prepared.notes, *request.notes, *metadata.warnings, *history_notes, *label_notes]
    earlier_scans = []
    for scan in history:
        try:
            earlier_scans.append(measurer.compare_scan(scan, prepared))
        except DaniError as error:
            notes.append(f"The scan at age {scan.age:g} was left out of the history. {error}")
    visits = [
        VentricleMeasurement(s.age, s.diagnosis or request.diagnosis, s.log_ventricle_ratio) for s in earlier_scans
    ]
    subject = Subject(baseline.volumes, request.latest.age, request.diagnosis, request.covariates, visits)
    subject, history_warnings = metadata.progression.filter_history(subject)
    notes += history_warnings

    def attach_rescan(forecast: Forecast) -> Forecast:
        keys = settings.seed, forecast.target_age, forecast.scenario.name
        rescan = Rescan.draw_for_scan(prepared.scan, prepared.labels, *keys, spline=resample_spline)
        return replace(forecast, rescan=rescan)

    # The solver is set up on one core, which leaves another for the normative model.
    with ThreadPoolExecutor(1) as executor:
        sex = get_sex_covariate(request.covariates)
        normative_model = executor.submit(build_normative_model, prepared.scan, prepared.qc_flags, baseline_ml, sex)
        cohort_labels = baseline.labels if source == COHORT_LABELS else None
        forecasts = model.predict(prepared, subject, request.target_ages, settings.scenarios, cohort_labels)
    if settings.rescan:
        forecasts = list(map_in_parallel(attach_rescan, forecasts))

    is_calibrated = any(forecast.intervals and not forecast.intervals_note for forecast in forecasts)
    if is_calibrated and source == COHORT_LABELS and not metadata.interval_calibration.uses_cohort_labels:
        notes.append("The volumes are of the cohort's labels. The intervals' widths were calibrated on dani's own.")
    if model.missing_slices:
        notes.append(f"Slice models {model.missing_slices} are missing, so the input was kept in their place.")
    return Simulation(
        model=model,
        prepared=prepared,
        labels=baseline.labels,
        age=subject.age,
        diagnosis=subject.diagnosis,
        volumes=baseline_ml,
        pace=metadata.progression.estimate_rate_factor(subject),
        forecasts=forecasts,
        notes=notes,
        normative_model=None if space.aligned or source == COHORT_LABELS else normative_model.result(),
        coregistered_images=coregistered_images,
        earlier_scans=[
            replace(scan, is_in_history=visit in subject.history)
            for scan, visit in zip(earlier_scans, visits, strict=True)
        ],
    )


def _select_history(
    model: AgeingModel, request: SimulationRequest, settings: SimulateSettings
) -> tuple[list[InputScan], list[str]]:
    """Return the earlier scans to use, earliest first, and a note if the model cannot use them."""
    history = sorted((scan for scan in request.history if scan.age < request.latest.age), key=lambda scan: scan.age)
    if not (history and settings.history):
        return [], []
    return (history, []) if model.has_displacement_field else ([], ["The paper's presets do not use earlier scans."])


def _select_volume_source(model: AgeingModel, scans: Sequence[InputScan]) -> tuple[str, list[str]]:
    """Return the source of the volumes, and a note if the cohort has labels that are not used."""
    if not any(scan.labels for scan in scans):
        return CROSS_SECTIONAL, []
    if not model.has_displacement_field:
        reason = "The paper's presets label each image that they draw."
    elif not all(scan.labels for scan in scans):
        reason = "Not every scan has them, and two segmenters' difference looks like atrophy."
    else:
        return COHORT_LABELS, []
    return CROSS_SECTIONAL, [f"The cohort's labels were not used. {reason}"]


def simulate_scan(
    image: ScanLike,
    *,
    age: float,
    diagnosis: str,
    model: AgeingModel | PathLike | None = None,
    history: Sequence[tuple[ScanLike, float]] = (),
    covariates: Mapping[str, object] | None = None,
    **settings: object,
) -> Simulation:
    """Simulate one brain at other ages, in memory.

    Args:
        image: A raw or stripped T1 scan, as a path or a nibabel image.
        age: The age at the scan, in years.
        diagnosis: The diagnosis at the scan: CN, SMC, MCI or AD, or one that `rates` defines.
        model: A `Model`, or its directory. By default, the bundled model.
        history: The subject's earlier scans, each with its age. They determine the rate factor, `pace`.
        covariates: Values of the model's covariates, such as `{"apoe4": 1}`. `sex` also selects the centiles.
        **settings: Fields of `SimulateSettings`, such as `target_ages`, `years`, `what_if` or `rates`.

    Returns:
        The simulation. Each of its `forecasts` has an `image`, and `volumes` and `intervals` in millilitres.

    Example:
        >>> simulation = simulate_scan("T1.nii.gz", age=60, diagnosis="CN", target_ages=[65, 70])
        >>> simulation.forecasts[-1].volumes["ventricles"]
    """
    parsed_settings = SimulateSettings(**settings)  # type: ignore[arg-type]
    age = parse_age(age)
    model = resolve_model(model, parsed_settings)
    earlier_scans = [InputScan(scan, parse_age(scan_age, "the age of an earlier scan")) for scan, scan_age in history]
    require(
        all(scan.age < age for scan in earlier_scans),
        f"Each scan of the history must be from before age {age:g}. Received: {[scan.age for scan in earlier_scans]}.",
    )
    request = SimulationRequest(
        InputScan(image, age),
        parse_diagnosis_name(diagnosis, allow_custom=bool(parsed_settings.rates)),
        parsed_settings.resolve_target_ages(age),
        earlier_scans,
        parse_covariates(model, covariates or {}),
    )
    request = request.resolve_for_model(model, parsed_settings)
    preload_networks(model)
    return run_request(model, request, parsed_settings)
