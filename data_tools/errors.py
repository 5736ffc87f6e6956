"""The exceptions for invalid input."""


class DaniError(Exception):
    """An error that the user can fix. The message states the cause and the remedy.

    Example:
        >>> try:
        ...     measure_scan("FLAIR.nii.gz")
        ... except DaniError as error:
        ...     print(error)
    """


class ConvergenceError(DaniError):
    """The deformation solver did not reach the requested volumes."""


def require(condition: object, message: str) -> None:
    """Raise `DaniError(message)` unless `condition` holds."""
    if not condition:
        raise DaniError(message)
