"""What earlier releases stored still opens. `scripts/build_fixtures.py` wrote each directory of `tests/fixtures`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dani_tf
from dani_tf import DaniError, PreparedData
from dani_tf.models.segmenter.inference import HEAD_MODELS
from data_tools.anatomy.template import TEMPLATE_GRID
from data_tools.io.image_reader import read_scan
from data_tools.io.migrations import migrate_manifest
from data_tools.io.schema import FORMAT_VERSION
from data_tools.preprocessing.reference_space import ReferenceSpace

FIXTURES = Path(__file__).parents[1] / "fixtures"
TRAINERS = {
    "ageing": (dani_tf.train, dani_tf.TrainSettings),
    "denoiser": (dani_tf.train_denoiser, dani_tf.DenoiserSettings),
    "synthesis": (dani_tf.train_synthesizer, dani_tf.SynthesisSettings),
}


@pytest.fixture(params=sorted(directory.name for directory in FIXTURES.glob("format_*")))
def stored(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "stored")


def run_model(kind, stored):
    scan = stored / "scan.nii.gz"
    if kind == "ageing":
        simulation = dani_tf.simulate_scan(
            scan, age=70, diagnosis="CN", model=stored / kind, years=[8], extrapolate=True
        )
        return simulation.forecasts[0].image.get_fdata()
    if kind == "denoiser":
        return dani_tf.denoise_scan(scan, model=stored / kind).get_fdata()
    with np.load(stored / "expected.npz") as expected:
        return dani_tf.Synthesizer.load(stored / kind).draw(expected["latents"])


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_model_and_its_checkpoint_give_the_stored_result(stored, kind):
    def assert_expected_output():
        with np.load(stored / "expected.npz") as expected:
            np.testing.assert_allclose(run_model(kind, stored), expected[kind], atol=1e-4 * expected[kind].max())

    assert_expected_output()
    shutil.rmtree(stored / kind / "saved_model")
    checkpoint = (stored / kind / "checkpoints" / "state.npz").read_bytes()
    train, settings = TRAINERS[kind]
    pinned = json.loads((stored / kind / "run.json").read_text())["settings"]
    train(
        stored / "data",
        stored / kind,
        settings(**{k: tuple(v) if isinstance(v, list) else v for k, v in pinned.items()}),
    )
    assert (stored / kind / "checkpoints" / "state.npz").read_bytes() == checkpoint
    assert_expected_output()


def test_prepared_data_gives_the_stored_image_and_is_scored(stored):
    data = PreparedData.open(stored / "data")
    record = data.splits["test"][0]
    with np.load(stored / "expected.npz") as expected:
        np.testing.assert_array_equal(data.read_slices(record)[0], expected["stored"])
        np.testing.assert_array_equal(data.scan(record).quantised_image, expected["stored"])
    report = dani_tf.evaluate(stored / "data", stored / "scores", model=stored / "ageing")
    assert json.loads(report.with_name("metrics.json").read_text())["overall"]["people"] == 1


@pytest.mark.parametrize(
    ("file", "open_file"),
    [
        ("data/manifest.json", lambda stored: PreparedData.open(stored / "data")),
        ("ageing/run.json", lambda stored: dani_tf.train(stored / "data", stored / "ageing")),
        *((f"{kind}/saved_model/assets.extra/dani.json", lambda s, kind=kind: run_model(kind, s)) for kind in TRAINERS),
    ],
)
def test_a_newer_format_is_refused_and_left_alone(stored, file, open_file):
    newer = json.dumps({"format_version": FORMAT_VERSION + 1})
    (stored / file).write_text(newer)
    with pytest.raises(DaniError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade dani"):
        open_file(stored)
    assert (stored / file).read_text() == newer


def test_a_format_1_space_has_only_the_parent_regions(head):
    manifest = {"space": {"grid": TEMPLATE_GRID.to_json(), "aligned": False}, "splits": {}}
    space = ReferenceSpace.from_json(migrate_manifest(manifest)["space"])
    assert len(space.regions) == 46
    assert "left_temporal_horn" not in space.regions
    old, new = (
        reference_space.prepare_scan(read_scan(head), HEAD_MODELS) for reference_space in (space, ReferenceSpace())
    )
    assert not np.isin(old.labels, [2, 49, 50, 116, 169]).any()
    assert np.isin([2, 49, 50, 116, 169], new.labels).all()
    assert old.regional_volumes.to_dict(space.regions) == pytest.approx(new.regional_volumes.to_dict(space.regions))
