"""The cores and memory that this process may use. Under Slurm, that is its allocation and not the whole node."""

import ctypes
import itertools
import os
import re
import sys

import psutil

_BYTES_PER_MEGABYTE = 2**20


def get_core_count() -> int:
    available_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(available_count, _read_slurm_integer("CPUS_PER_TASK") or available_count)


def get_memory_bytes() -> int:
    """Return this task's memory: by `--mem-per-cpu`, else its fraction of `--mem` or of the physical memory."""
    total_bytes = int(psutil.virtual_memory().total)
    if megabytes := _read_slurm_integer("MEM_PER_CPU"):
        return min(total_bytes, megabytes * _BYTES_PER_MEGABYTE * get_core_count())
    hosts = list_slurm_task_hosts()
    local_task_count = hosts.count(hosts[_read_slurm_integer("PROCID")]) if hosts else 1
    return (
        min(total_bytes, _read_slurm_integer("MEM_PER_NODE") * _BYTES_PER_MEGABYTE or total_bytes) // local_task_count
    )


def release_freed_memory() -> None:
    """Return the heap's free pages to the system. glibc keeps freed blocks of up to 32 MB for each thread."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def list_slurm_task_hosts() -> list[str]:
    """Return the host of each task of this `srun` step, by rank. The list is empty outside a step."""
    if not _read_slurm_integer("STEP_NUM_TASKS"):
        return []
    # "2(x3),1" means two tasks on each of three nodes, and one on the last.
    repeats = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in repeats for _ in range(int(nodes or 1))]
    nodes = expand_hosts(os.environ["SLURM_STEP_NODELIST"])
    return [node for node, tasks in zip(nodes, counts, strict=True) for _ in range(tasks)]


def expand_hosts(node_list: str) -> list[str]:
    """Return the host names of a Slurm node list, in its order.

    Example:
        >>> expand_hosts("gpu[9-10]-ib,login")
        ['gpu9-ib', 'gpu10-ib', 'login']
    """
    hosts: list[str] = []
    for pattern in re.findall(r"(?:\[[^]]*\]|[^,])+", node_list):
        # Plain text and ranges alternate.
        pieces = re.split(r"\[([^]]*)\]", pattern)
        choices = [_expand_ranges(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _expand_ranges(ranges: str) -> list[str]:
    """Expand `08-10,12` to 08, 09, 10 and 12."""
    bounds = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [str(n).zfill(len(first)) for first, last in bounds for n in range(int(first), int(last or first) + 1)]


def _read_slurm_integer(name: str) -> int:
    return int(os.environ.get(f"SLURM_{name}") or 0)
