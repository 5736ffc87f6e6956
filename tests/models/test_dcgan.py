"""The DCGAN, the novelty scores of its samples, and the summary of a rating study."""

import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from training.helpers import SMALL_DATA

from dani_tf import PreparedData, SynthesisSettings, Synthesizer
from dani_tf.evaluation.novelty import NoveltyScorer
from dani_tf.models.dcgan.network import build_discriminator, build_generator
from dani_tf.models.layers.adversarial_losses import compute_energy_loss
from data_tools.dataset.manifest import read_middle_slices
from data_tools.io.image_reader import read_scan


def test_the_paper_preset_is_the_published_network(dani, tmp_path):
    paper = SynthesisSettings.from_preset("paper")
    assert (paper.learning_rate, paper.neighbours, paper.refined) == (1e-4, 0, False)
    generator = build_generator(np.zeros((32, 48)), 2, refined=False)
    discriminator = build_discriminator((32, 48), 2, paper.dropout, refined=False)
    for network, stride in ((generator, 1), (discriminator, 2)):
        assert {(c.kernel_size, c.strides) for c in network.layers if isinstance(c, layers.Conv2D)} == {
            ((3, 3), (stride,) * 2)
        }
    assert sum(isinstance(layer, layers.BatchNormalization) for layer in generator.layers) == 5
    assert sum(isinstance(layer, layers.Dropout) and layer.rate > 0 for layer in discriminator.layers) == 4
    dani(
        "synthesize train",
        data=SMALL_DATA,
        out=tmp_path,
        preset="paper",
        width=2,
        batch_size=2,
        steps=2,
        require_learning=False,
    )
    model = Synthesizer.load(tmp_path)
    assert model.draw(model.latents(3)).shape == (3, *PreparedData.open(SMALL_DATA).space.grid.shape[1:])


def test_energy_loss_is_minimal_at_the_real_variance():
    real, other = np.random.default_rng(0).normal(size=(2, 16, 16, 16)).astype(np.float32)
    losses = [float(compute_energy_loss(tf.constant(real), tf.constant(other * sd))) for sd in (0, 0.5, 1, 2)]
    assert np.argmin(losses) == 2


@given(st.integers(0, 99))
def test_novelty_scores_detect_memorisation_and_mode_collapse(seed):
    training, independent = 5 + np.random.default_rng(seed).normal(size=(2, 10, 20, 20))
    novelty = NoveltyScorer(training)
    assert novelty.compute_scores(2 * training[:4] + 1)["nearest"] == pytest.approx(1)
    assert novelty.compute_scores(independent[[0, 0, 0]])["between"] == pytest.approx(1)
    assert novelty.compute_scores(independent)["nearest"] < 0.2
    assert novelty.compute_scores(independent)["between"] < 0.1


def test_samples_have_the_cohort_grid_and_their_nearest_training_slice(samples, slice_data):
    data = PreparedData.open(slice_data)
    scans = [read_scan(path) for path in sorted((samples / "samples").glob("*.nii.gz"))]
    assert len(scans) == len(list((samples / "samples").glob("*.png"))) == 6
    assert all(scan.grid.is_equivalent_to(data.space.grid) for scan in scans)
    assert b"SYNTHETIC" in nib.load(scans[0].name).header["descrip"].item()
    training = read_middle_slices(data, "train")[:, 0]
    mask = np.mean(training > 0, axis=0) >= 0.5
    expected = np.corrcoef(scans[0].voxels[0][mask], training[:, mask])[0, 1:]
    np.testing.assert_allclose(pd.read_csv(samples / "correlation.csv", index_col=0).iloc[0], expected, atol=1e-3)
    assert pd.read_csv(samples / "nearest.csv")["subject"][0] == data.splits["train"][expected.argmax()].subject
    metrics = json.loads((samples / "metrics.json").read_text())
    assert metrics["unseen"]["slices"] == 36
    assert metrics["synthetic"]["between"] < 1


def test_second_sampling_appends_to_the_rating_key(dani, samples, gan_run, tmp_path):
    out = shutil.copytree(samples, tmp_path / "out")
    dani("synthesize sample", model=gan_run, out=out, count=2, seed=1)
    key = pd.read_csv(out / "key.csv")
    assert key[:12].equals(pd.read_csv(samples / "key.csv"))
    assert len(key) == 16
    assert len(list((out / "samples").iterdir())) == 4


def test_copied_model_samples_without_data_and_rejects_other_data(dani, gan_run, slab_data, tmp_path):
    model_copy = shutil.copytree(gan_run / "saved_model", tmp_path / "copy")
    dani("synthesize sample", model=model_copy, out=tmp_path / "out", count=2)
    assert "--data" in (tmp_path / "out" / "report.html").read_text()
    assert (tmp_path / "out" / "walk.gif").exists()
    assert "learnt from" in dani("synthesize sample", model=model_copy, data=slab_data, out=tmp_path / "x", status=1)
    assert not any(b"phantom" in path.read_bytes() for path in model_copy.rglob("*") if path.is_file())


def test_ratings_are_read_from_spreadsheet_csv_dialects(dani, tmp_path):
    (tmp_path / "key.csv").write_text("slice,kind\na,real\nb,synthetic\nc,real\nd,synthetic\n")
    (tmp_path / "one.csv").write_text("slice,rating\na,5\nb,2\nc,4\nd,\n")
    (tmp_path / "two.csv").write_text("Slice;Rating\r\nd;3,0\r\na;3\r\n", encoding="utf-8-sig")
    flags = {"ratings": f"{tmp_path}/one.csv,{tmp_path}/two.csv", "key": tmp_path / "key.csv", "out": tmp_path / "out"}
    dani("synthesize ratings", **flags)
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert metrics["raters"]["one"]["real"] == {"slices": 2, "mean": 4.5, "counts": [0, 0, 0, 1, 1]}
    assert [metrics["overall"][kind]["mean"] for kind in ("real", "synthetic")] == [4, 2.5]
    for rows, message in (("z,1", "that deck's key"), ("a,6", "1 to 5"), ("a,1\na,2", "twice"), ("a,", "no rating")):
        (tmp_path / "two.csv").write_text(f"slice,rating\n{rows}\n")
        assert message in dani("synthesize ratings", status=1, **flags)
