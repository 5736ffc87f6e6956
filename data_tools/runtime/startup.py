"""Importing TensorFlow quickly, with oneDNN enabled and its start-up logs filtered."""

import faulthandler
import gc
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

_STARTUP_LOG_PATTERN = re.compile(
    rb"^(WARNING: All log messages before absl|[IWE]\d{4} [\d:.]+ +\d+ \S+\]).*\n(=== Source Location.*\n(.+\n)*\n)?",
    re.MULTILINE,
)
# TensorFlow imports these if it can. Nothing else imports them while it loads.
_OPTIONAL_MODULES = ("keras", "h5py")
_IMPORT_LOCK = threading.Lock()
_IS_CLI_PROCESS = threading.Event()


def _set_environment_defaults() -> bool:
    """Set TensorFlow's unset environment variables. Return whether its log level was unset, and so is silenced."""
    # TensorFlow leaves oneDNN off on some AMD processors, where it is faster too.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Otherwise a process takes all the memory of each GPU that it sees, and the node's other tasks get none.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    should_silence = "TF_CPP_MIN_LOG_LEVEL" not in os.environ
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    return should_silence


def configure_cli_process() -> None:
    """Configure a process in which only dani runs. Native standard error is discarded, unless there are workers."""
    _IS_CLI_PROCESS.set()
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # Work is parallelised by scan and by block, and idle BLAS threads busy-wait. This must precede NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if (
        _set_environment_defaults()
        and "TF_CONFIG" not in os.environ
        and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1
    ):
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        faulthandler.enable(sys.stderr)


def disable_memory_pool() -> None:
    """Make TensorFlow release freed memory for NumPy to use. It must precede the import, and slows training."""
    os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")


def load_tensorflow() -> None:
    """Import TensorFlow, once. Call this before any other import of TensorFlow or Keras."""
    with _IMPORT_LOCK:
        if "tensorflow" not in sys.modules:
            with (
                _filter_startup_logs() if _set_environment_defaults() else nullcontext(),
                _reduce_import_overhead() if _IS_CLI_PROCESS.is_set() else nullcontext(),
            ):
                import tensorflow as tf

                tf.config.list_physical_devices()


@contextmanager
def _filter_startup_logs() -> Iterator[None]:
    """Buffer standard error, and forward it without TensorFlow's start-up logs, which ignore the log level."""
    with os.fdopen(os.dup(2), "wb") as stderr, tempfile.TemporaryFile() as buffer:
        os.dup2(buffer.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            buffer.seek(0)
            stderr.write(_STARTUP_LOG_PATTERN.sub(b"", buffer.read()))


@contextmanager
def _reduce_import_overhead() -> Iterator[None]:
    """Disable the garbage collector and TensorFlow's optional imports, which take half of the import time.

    A SavedModel needs no Keras, and training imports it afterwards.
    """
    gc.disable()
    blocked = [name for name in _OPTIONAL_MODULES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in blocked:
            del sys.modules[name]
        gc.freeze()
        gc.enable()
