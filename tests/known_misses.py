"""A check for a result that is known to miss its target, and must not get worse."""

import pytest


def check_known_miss(error, *, target, regression_bound):
    """Fail if `error` exceeds `regression_bound`, and xfail if it exceeds only `target`. It must end its test."""
    assert abs(error) <= regression_bound, f"The error {error:.4g} exceeds the regression bound {regression_bound:g}."
    if abs(error) > target:
        pytest.xfail(f"The error {error:.3g} exceeds the target {target:g}.")
