"""Device selection, and several replicas, several workers and killed jobs as local processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import tensorflow as tf
from training.helpers import SMALL_DATA, read_variables, train_without_export

from dani_tf import TrainSettings, train
from dani_tf.training import distribute
from dani_tf.training.checkpoint import load_checkpoint
from data_tools.runtime.resources import get_core_count, get_memory_bytes, list_slurm_task_hosts

COMMON_SETTINGS = {"width": 4, "learning_rate": 0.0003, "weight_b": 0.01, "require_learning": False}
SETTINGS = COMMON_SETTINGS | {"steps": 48, "batch_size": 2}
# Frequent checkpoints, so that a short run has some, and few stages, so that a call runs several steps.
STAGE_COUNT = 12
PROGRAM = f"""
import os, tensorflow as tf
if "REPLICAS" in os.environ:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from dani_tf.training import budget, loop
budget.STAGE_COUNT = {STAGE_COUNT}
loop.CHECKPOINT_SECONDS = 0.05
from dani_tf.cli.main import main
main()
"""
TESLA_LISTING = (0, "GPU 0: Tesla T4 (UUID: GPU-1)")


@pytest.fixture
def start_job(slab_data):
    processes = []

    def start_process(run_directory, settings=SETTINGS, command="train", data=slab_data, **environment):
        flags = [f"--{name}={value}" for name, value in (settings | {"data": data, "out": run_directory}).items()]
        arguments = [sys.executable, "-c", PROGRAM, *command.split(), *flags]
        processes.append(subprocess.Popen(arguments, env=os.environ | environment, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()


@pytest.fixture(scope="module")
def expected_variables(once, slab_data):
    """The checkpoint of an uninterrupted run on one device."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dani_tf.training.budget.STAGE_COUNT", STAGE_COUNT)
        run = once("single_device", lambda out: train_without_export(train, slab_data, out, TrainSettings(**SETTINGS)))
    return read_variables(run)


def wait_for_exit(process, status=0):
    stderr = process.communicate(timeout=240)[1]
    assert process.returncode == status, stderr[-3000:]
    return stderr


def read_step(run_directory):
    return load_checkpoint(run_directory / "checkpoints" / "state.npz").step


def wait_for_step(run_directory, step, process):
    while read_step(run_directory) < step:
        assert process.poll() is None, process.stderr.read()[-3000:]
        time.sleep(0.02)


def assert_same_generator(run_directory, expected, tolerance):
    """Compare the last layer, which is initialised to 0, so that all of its norm comes from training."""
    actual = read_variables(run_directory)
    kernel, *moments = (name for name, value in expected.items() if value.shape == (3, 3, 3, 4, 9))
    assert read_step(run_directory) == SETTINGS["steps"]
    assert np.linalg.norm(actual[kernel] - expected[kernel]) <= tolerance * np.linalg.norm(expected[kernel])
    # Adam's update is invariant to the gradient's scale, but its moments are not.
    for name in moments:
        assert np.linalg.norm(actual[name]) == pytest.approx(np.linalg.norm(expected[name]), rel=0.05)


@pytest.mark.slow
def test_two_replicas_match_one_device(start_job, expected_variables, tmp_path):
    wait_for_exit(start_job(tmp_path, REPLICAS="2"))
    assert_same_generator(tmp_path, expected_variables, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "is_3d"), [("denoise train", True), ("synthesize train", False)])
def test_other_networks_train_on_two_replicas(start_job, slab_data, tmp_path, command, is_3d):
    settings = {"steps": 5, "width": 2, "batch_size": 2, "require_learning": False}
    wait_for_exit(start_job(tmp_path, settings, command, slab_data if is_3d else SMALL_DATA, REPLICAS="2"))
    assert read_step(tmp_path) == 5
    assert (tmp_path / "saved_model" / "saved_model.pb").exists()


@pytest.mark.slow
def test_resume_after_sigterm_and_sigkill_is_exact(start_job, expected_variables, tmp_path):
    job = start_job(tmp_path)
    wait_for_step(tmp_path, 5, job)
    job.send_signal(signal.SIGTERM)
    assert "goes on from here" in wait_for_exit(job, 130)
    assert not (tmp_path / "saved_model").exists()
    job = start_job(tmp_path)
    wait_for_step(tmp_path, read_step(tmp_path) + 5, job)
    job.kill()
    wait_for_exit(job, -signal.SIGKILL)
    assert read_step(tmp_path) < SETTINGS["steps"]
    wait_for_exit(start_job(tmp_path))
    assert_same_generator(tmp_path, expected_variables, 0)


@pytest.mark.slow
def test_killed_worker_ends_the_job_and_slurm_tasks_resume_it(start_job, expected_variables, tmp_path):
    with socket.socket() as first, socket.socket() as second:
        for listener in (first, second):
            listener.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (first, second)]}
    configs = (json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}}) for rank in (0, 1))
    chief, worker = (start_job(tmp_path, TF_CONFIG=config) for config in configs)
    wait_for_step(tmp_path, 5, chief)
    worker.kill()
    assert "another worker was lost" in wait_for_exit(chief, 1)
    slurm = {"STEP_NUM_TASKS": 2, "STEP_NODELIST": "localhost", "STEP_TASKS_PER_NODE": 2, "JOB_ID": os.getpid()}
    tasks = ({f"SLURM_{name}": str(value) for name, value in (slurm | {"PROCID": rank}).items()} for rank in (0, 1))
    for worker in [start_job(tmp_path, **environment) for environment in tasks]:
        wait_for_exit(worker)
    assert_same_generator(tmp_path, expected_variables, 0.01)
    assert (tmp_path / "saved_model" / "saved_model.pb").exists()


@pytest.mark.slow
def test_gradient_accumulation_on_two_replicas_matches_one_device(start_job, slab_data, tmp_path):
    """Three micro-batches do not divide evenly between two replicas."""
    settings = COMMON_SETTINGS | {"preset": "paper_small", "image_size": 32, "slice_count": 1, "steps": 3}
    settings |= {"batch_size": 6, "micro_batch": 2}
    job = start_job(tmp_path / "two", settings, REPLICAS="2")
    train_without_export(train, slab_data, tmp_path / "one", TrainSettings.from_preset(**settings))
    wait_for_exit(job)
    expected, actual = (
        np.concatenate(list(read_variables(tmp_path / name, "start").values()), axis=None) for name in ("one", "two")
    )
    assert np.linalg.norm(actual - expected) < 0.001 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("nodes", "tasks", "hosts"),
    [
        ("gpu[9-10]", "1(x2)", "gpu9:0 gpu10:0"),
        ("gpu[1-2]-ib", "2,1", "gpu1-ib:0 gpu1-ib:1 gpu2-ib:0"),
        ("z,r[1-2]n[08,10]", "1(x5)", "z:0 r1n08:0 r1n10:0 r2n08:0 r2n10:0"),
    ],
)
def test_ranks_follow_the_slurm_node_list(monkeypatch, nodes, tasks, hosts):
    for name, value in {"NUM_TASKS": len(hosts.split()), "NODELIST": nodes, "TASKS_PER_NODE": tasks}.items():
        monkeypatch.setenv(f"SLURM_STEP_{name}", str(value))
    assert " ".join(distribute.build_worker_addresses(list_slurm_task_hosts(), 0)) == hosts.replace(":", ":2000")


def test_tasks_on_one_node_divide_its_memory(monkeypatch):
    assert get_memory_bytes() <= psutil.virtual_memory().total
    slurm = {"STEP_NUM_TASKS": 2, "STEP_NODELIST": "a", "STEP_TASKS_PER_NODE": 2, "PROCID": 1, "MEM_PER_NODE": 1000}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert get_memory_bytes() == 500 * 2**20
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "300")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert get_core_count() == 1
    assert get_memory_bytes() == 300 * 2**20


def test_tasks_on_one_node_divide_its_gpus(monkeypatch):
    selections = []
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: [0, 1, 2, 3])
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda gpus, _: selections.append(gpus))
    assert distribute._select_gpus(local_rank=1, task_count=2) == 2
    assert distribute._select_gpus(local_rank=5, task_count=8) == 1
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "4")
    assert distribute._select_gpus(local_rank=1, task_count=2) == 4
    assert selections == [[2, 3], [1]]


@pytest.mark.parametrize(
    ("listing", "visible_devices", "built_with_cuda", "expected"),
    [
        (TESLA_LISTING, "", True, "GPU 0: Tesla T4 is not used: CUDA_VISIBLE_DEVICES"),
        (TESLA_LISTING, "0", False, "built without CUDA"),
        (TESLA_LISTING, "0", True, "TensorFlow says: Cannot dlopen some GPU libraries."),
        ((18, "Driver/library version mismatch"), "0", True, "version mismatch"),
    ],
)
def test_unused_gpu_is_diagnosed(monkeypatch, listing, visible_devices, built_with_cuda, expected):
    log = "W0000 00:00:1.5   7 gpu_device.cc:2342] Cannot dlopen some GPU libraries.\nI0000 0 7 port.cc:1] oneDNN"
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(distribute, "_run_command", lambda command, **_: listing if "-L" in command else (0, log))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    message = distribute.diagnose_unused_gpu(built_with_cuda=built_with_cuda)
    assert expected in message
    assert "oneDNN" not in message


def test_missing_driver_is_reported_only_with_an_nvidia_device(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setattr(distribute, "PCI_DEVICES", tmp_path)
    assert not distribute.diagnose_unused_gpu(built_with_cuda=True)
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "vendor").write_text("0x10de\n")
    (tmp_path / "0" / "class").write_text("0x030200\n")
    assert "driver is not installed" in distribute.diagnose_unused_gpu(built_with_cuda=True)
