"""The distribution strategy (one device, all local GPUs or several workers), precision, and GPU diagnostics."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import keras
import tensorflow as tf

from data_tools.errors import DaniError
from data_tools.runtime.resources import list_slurm_task_hosts

_FIRST_PORT = 20000
_PORT_BLOCK_COUNT = 500
_PORTS_PER_JOB = 16
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR_ID = "0x10de"
_DISPLAY_CLASS_PREFIX = "0x03"
_TIMEOUT_SECONDS = 60
_CUDA_LOG_PATTERN = re.compile(r"^[IWE]\d{4} .*?\] (.*(?:cuda|cuinit|gpu|dlopen).*)$", re.IGNORECASE | re.MULTILINE)


@cache
def choose_strategy() -> tf.distribute.Strategy:
    """A multi-worker strategy if TF_CONFIG or an `srun` step names several tasks, else one for the local devices."""
    resolvers = tf.distribute.cluster_resolver
    try:
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    except (ValueError, AttributeError) as error:
        raise DaniError(f"TF_CONFIG is not a JSON object ({error}). Correct it, or unset it.") from error
    if sum(map(len, cluster.values())) > 1:
        return tf.distribute.MultiWorkerMirroredStrategy(resolvers.TFConfigClusterResolver())
    if len(hosts := list_slurm_task_hosts()) > 1:
        rank = int(os.environ["SLURM_PROCID"])
        gpu_count = _select_gpus(local_rank=hosts[:rank].count(hosts[rank]), task_count=hosts.count(hosts[rank]))
        spec = tf.train.ClusterSpec({"worker": build_worker_addresses(hosts, int(os.environ.get("SLURM_JOB_ID", 0)))})
        resolver = resolvers.SimpleClusterResolver(
            spec, "", "worker", rank, num_accelerators={"GPU": gpu_count}, rpc_layer="grpc"
        )
        return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return tf.distribute.MirroredStrategy(devices) if len(devices) > 1 else tf.distribute.get_strategy()


def build_worker_addresses(hosts: Sequence[str], job_id: int) -> list[str]:
    """The `host:port` of each rank. Ports depend on `job_id`, because several jobs may share a node."""
    first_port = _FIRST_PORT + job_id % _PORT_BLOCK_COUNT * _PORTS_PER_JOB
    return [f"{host}:{first_port + hosts[:rank].count(host)}" for rank, host in enumerate(hosts)]


def _select_gpus(*, local_rank: int, task_count: int) -> int:
    """Hide the GPUs of the node's other tasks, unless Slurm binds them, and return the number that stay visible."""
    gpus = tf.config.list_physical_devices("GPU")
    if gpus and not any(f"SLURM_{name}" in os.environ for name in ("GPUS_PER_TASK", "GPU_BIND", "TRES_BIND")):
        # All workers need the same number of GPUs. With more tasks than GPUs, tasks share them.
        gpus_per_task = max(len(gpus) // task_count, 1)
        gpus = gpus[local_rank * gpus_per_task % len(gpus) :][:gpus_per_task]
        tf.config.set_visible_devices(gpus, "GPU")
    return len(gpus)


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Whether this process is the worker that writes files."""
    return bool(strategy.extended.should_checkpoint)


def should_use_xla(strategy: tf.distribute.Strategy) -> bool:
    """True for a single GPU. XLA slows the backward pass on a CPU, and cannot compile a step that merges replicas."""
    return bool(tf.config.list_logical_devices("GPU")) and strategy.num_replicas_in_sync == 1


def has_bfloat16() -> bool:
    """Whether there are GPUs, and all of them support bfloat16 (compute capability 8.0)."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return bool(min((gpu.get("compute_capability", (0, 0)) for gpu in details), default=(0, 0)) >= (8, 0))


@contextmanager
def enter_training_scope(strategy: tf.distribute.Strategy, *, bfloat16: bool | None = None) -> Iterator[None]:
    """The scope in which to build a trainer. `bfloat16`, which needs no loss scaling, defaults to `has_bfloat16()`."""
    if bfloat16 is None:
        bfloat16 = has_bfloat16()
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16" if bfloat16 else "float32")
    try:
        with strategy.scope():
            yield
    finally:
        keras.config.set_dtype_policy(previous_policy)


def describe_devices(strategy: tf.distribute.Strategy) -> str:
    """A sentence that names this process's devices and, on the CPU, the reason why any GPU is unused."""
    names = [
        f"GPU {index} ({tf.config.experimental.get_device_details(gpu).get('device_name', 'unknown model')})"
        for index, gpu in enumerate(tf.config.get_visible_devices("GPU"))
    ]
    replica_count = strategy.num_replicas_in_sync
    suffix = f", with {replica_count} replicas in all" if replica_count > 1 else ""
    if names:
        return f"Training on {', '.join(names)}{suffix}."
    return f"Training on the CPU{suffix}. {diagnose_unused_gpu(built_with_cuda=tf.test.is_built_with_cuda())}".strip()


def diagnose_unused_gpu(*, built_with_cuda: bool) -> str:
    """The cause and the fix when TensorFlow silently falls back to the CPU, or "" if there is no NVIDIA GPU."""
    executable = shutil.which("nvidia-smi")
    if executable is None:
        return "An NVIDIA GPU is not used: its driver is not installed." if _has_nvidia_device() else ""
    exit_status, listing = _run_command([executable, "-L"])
    if exit_status or not listing.startswith("GPU"):
        return f"No GPU is used, as the NVIDIA driver offers none. nvidia-smi says: {listing}"
    prefix = f"{listing.splitlines()[0].partition(' (UUID')[0]} is not used"
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices in ("", "-1"):
        return f"{prefix}: CUDA_VISIBLE_DEVICES={visible_devices!r} hides it."
    if not built_with_cuda:
        return f"{prefix}: this TensorFlow was built without CUDA. On Windows, use WSL2."
    cause = 'TensorFlow cannot start CUDA. `pip install ".[gpu]"` adds its libraries.'
    return f"{prefix}: {cause} {_collect_cuda_log()}".strip()


def _has_nvidia_device() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA_VENDOR_ID
        and (device / "class").read_text().startswith(_DISPLAY_CLASS_PREFIX)
        for device in PCI_DEVICES.glob("*")
    )


def _collect_cuda_log() -> str:
    """TensorFlow's start-up messages about CUDA. This process suppressed its own, so they come from a subprocess."""
    code = "import tensorflow as tf; tf.config.list_physical_devices('GPU')"
    _, output = _run_command([sys.executable, "-c", code], TF_CPP_MIN_LOG_LEVEL="0")
    messages = dict.fromkeys(_CUDA_LOG_PATTERN.findall(output))
    return f"TensorFlow says: {' '.join(messages)}" if messages else ""


def _run_command(command: list[str], **environment: str) -> tuple[int, str]:
    """The exit status of `command`, and its stdout and stderr."""
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | environment, timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, str(error)
    return result.returncode, (result.stdout + result.stderr).strip()
