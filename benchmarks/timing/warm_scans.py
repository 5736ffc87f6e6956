"""The functions for one subject, as a notebook calls them: the models are loaded, and the scan is a new one."""

from collections.abc import Iterable

import dani_tf
from dani_tf.models.ageing.model import AgeingModel
from data_tools.io.image_reader import read_scan
from timing.baselines import time_warp
from timing.timer import measure_seconds, print_comparison


def _simulate_images(head: str, model: AgeingModel, years: Iterable[int]) -> None:
    for forecast in dani_tf.simulate_scan(head, age=50, diagnosis="CN", model=model, years=list(years)).forecasts:
        _ = forecast.image


def time_all_functions(head: str, later: str, warm_up_head: str, size: str, baseline_seconds: str) -> None:
    """Time each function on `head`, whose second visit is `later`, after a call on `warm_up_head`."""
    model = dani_tf.Model.load()
    denoiser = dani_tf.Denoiser.load()
    _simulate_images(warm_up_head, model, [1])
    dani_tf.denoise_scan(warm_up_head, model=denoiser)
    cubic_seconds = time_warp(read_scan(head).voxels, 3)

    segmentation_seconds = measure_seconds(lambda: dani_tf.measure_scan(head).volumes)
    print_comparison(f"`measure_scan`, {size}", segmentation_seconds, "one cubic SciPy warp", cubic_seconds)
    simulate_seconds = measure_seconds(lambda: _simulate_images(head, model, [2, 5, 10]))
    print_comparison(
        f"`simulate_scan`, {size}, three ages", simulate_seconds, "three cubic SciPy warps", 3 * cubic_seconds
    )
    atrophy_seconds = measure_seconds(lambda: dani_tf.atrophy_scan(head, {"hippocampus": -3, "total_brain": -1}))
    print_comparison(f"`atrophy_scan`, {size}", atrophy_seconds, "`simulate_scan` above", simulate_seconds)
    change_seconds = measure_seconds(lambda: dani_tf.change_scans(head, later).percent)
    print_comparison(f"`change_scans`, {size}s", change_seconds, "`measure_scan` twice", 2 * segmentation_seconds)
    denoise_seconds = measure_seconds(lambda: dani_tf.denoise_scan(head, model=denoiser))
    print_comparison(f"`denoise_scan`, {size}", denoise_seconds, "3D non-local means", float(baseline_seconds))


def time_ten_ages(head: str, warm_up_head: str) -> None:
    model = dani_tf.Model.load()
    _simulate_images(warm_up_head, model, [1])
    linear_seconds = time_warp(read_scan(head).voxels, 1)
    # The first head of a resolution also compiles the deformation solver, which the two calls after it do not.
    cold_seconds = measure_seconds(lambda: _simulate_images(head, model, [5]))
    one_age_seconds = measure_seconds(lambda: _simulate_images(head, model, [5]))
    ten_age_seconds = measure_seconds(lambda: _simulate_images(head, model, range(1, 11)))
    print_comparison("`simulate_scan`, the first 256³ head, one age", cold_seconds, "the same again", one_age_seconds)
    print_comparison(
        "`simulate_scan`, 256³ head, ten ages", ten_age_seconds, "ten linear SciPy warps", 10 * linear_seconds
    )
    print_comparison("A further age", (ten_age_seconds - one_age_seconds) / 9, "one linear SciPy warp", linear_seconds)
