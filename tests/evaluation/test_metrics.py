"""The metrics of one forecast."""

import numpy as np
import pytest

from dani_tf.evaluation import metrics


def test_volume_error_decomposes_into_reconstruction_and_ageing():
    reconstructed, predicted, baseline, follow_up = ({"ventricles": ml, "total_brain": 1000} for ml in (40, 43, 30, 35))
    result = metrics.decompose_volume_error((reconstructed, predicted), (baseline, follow_up))
    assert result == pytest.approx({"redrawing": 1, "ageing": 0.2, "ventricle_growth": 0.3})


def test_metrics_match_manual_calculation():
    errors = metrics.compute_volume_errors(
        {"ventricles": 30, "total_brain": 1000}, {"ventricles": 40, "total_brain": 800}
    )
    assert errors == pytest.approx({"ventricles_error": 2, "ventricles_ml_error": 10})
    image = np.float32(np.random.default_rng(0).random((1, 20, 20)))
    result = metrics.compute_image_metrics(image + np.float32(0.1), image, 2 * image, image > -1)
    assert (result["mse"], result["psnr"], result["sharpness"]) == pytest.approx((0.01, 20, 0.5), rel=1e-4)
    ramps = np.tensordot([3, 1, 1], np.indices((4, 4, 4)), 1)
    assert metrics.compute_slice_discontinuity(ramps, ramps > -1) == 3


def test_total_error_reproduces_published_table_1():
    table = [
        [0.078, 0.072, 4.002, 1.248, 1.854, 1.854],
        [0.073, 0.071, 3.637, 1.21, 1.59, 1.59],
        [0.062, 0.057, 1.707, 1.298, 2.748, 2.748],
        [0.081, 0.074, 4.306, 1.268, 1.937, 1.937],
        [0.074, 0.061, 2.395, 1.258, 1.781, 1.781],
    ]
    np.testing.assert_allclose(
        metrics.compute_total_error(np.array(table)), [0.583, 0.358, 0.500, 0.710, 0.334], atol=0.01
    )
