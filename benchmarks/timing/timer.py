"""Timing a call or a whole process, and printing a row of the table."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parents[1]
TABLE_HEADER = "| Feature | dani | Baseline | Its figure | Ratio | Peak memory |\n|---|---|---|---|---|---|"
# The variable that tells every process of a run to count processor seconds.
PROCESSOR_TIME_VARIABLE = "DANI_BENCHMARK_PROCESSOR_TIME"


@dataclass(frozen=True)
class ProcessResult:
    seconds: float
    gigabytes: float
    stdout: str


@dataclass(frozen=True)
class ElapsedTime:
    wall_seconds: float
    processor_seconds: float

    def __str__(self) -> str:
        return f"{self.wall_seconds:.1f} s ({self.processor_seconds:.1f} s of processor time)"


def _read_processor_clock() -> float:
    """Return the processor seconds of this process and of its terminated children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def time_call[T](function: Callable[[], T]) -> tuple[T, ElapsedTime]:
    """Call `function`, and return its result with its wall time and processor time."""
    wall_start, processor_start = time.perf_counter(), _read_processor_clock()
    value = function()
    return value, ElapsedTime(time.perf_counter() - wall_start, _read_processor_clock() - processor_start)


def read_clock() -> float:
    return _read_processor_clock() if os.environ.get(PROCESSOR_TIME_VARIABLE) else time.perf_counter()


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = read_clock()
    function()
    return read_clock() - start_time


def measure_warm_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the mean seconds of `repeat_count` calls, after one warm-up call."""
    function()
    return sum(measure_seconds(function) for _ in range(repeat_count)) / repeat_count


def run_python(*arguments: object, status: int = 0, interpreter: str = sys.executable) -> ProcessResult:
    """Time a whole process. The caller must stay small, as a child's peak memory starts from its parent's."""
    with tempfile.TemporaryFile("w+") as stdout_file, tempfile.TemporaryFile("w+") as stderr_file:
        start_time = read_clock()
        process = subprocess.Popen(
            [interpreter, *map(str, arguments)], stdout=stdout_file, stderr=stderr_file, cwd=BENCHMARK_DIRECTORY
        )
        _, wait_status, usage = os.wait4(process.pid, 0)
        elapsed = read_clock() - start_time
        for file in (stdout_file, stderr_file):
            file.seek(0)
        if os.waitstatus_to_exitcode(wait_status) != status:
            sys.exit(stderr_file.read())
        return ProcessResult(
            elapsed, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, stdout_file.read()
        )


def run_dani(*arguments: str, status: int = 0, **flags: object) -> ProcessResult:
    return run_python(
        "-m", "dani_tf", *arguments, *(f"--{name}={value}" for name, value in flags.items()), status=status
    )


def run_in_subprocess(module: str, function: str, *arguments: object) -> None:
    """Call a function of this package with its arguments as text, and forward its standard output."""
    script = f"import sys; from timing.{module} import {function}; {function}(*sys.argv[1:])"
    print(run_python("-c", script, *arguments).stdout, end="", flush=True)


def print_comparison(
    name: str, result: float | ProcessResult, baseline: str, baseline_result: float | ProcessResult, unit: str = "s"
) -> None:
    memory = f"{result.gigabytes:.2f} GB" if isinstance(result, ProcessResult) else ""
    value_seconds, baseline_seconds = (
        value.seconds if isinstance(value, ProcessResult) else value for value in (result, baseline_result)
    )
    cells = (
        name,
        f"{value_seconds:.3g} {unit}",
        baseline,
        f"{baseline_seconds:.3g} {unit}",
        f"{value_seconds / baseline_seconds:.2f}",
        memory,
    )
    print(f"| {' | '.join(cells)} |", flush=True)
