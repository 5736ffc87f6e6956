"""The upgrades of stored dictionaries. `tests/compatibility` opens whole directories of each format."""

import json
from pathlib import Path

import pytest

from data_tools.anatomy.label_schema import OUTPUT_LABELS, PARENT_OUTPUT_LABELS
from data_tools.dataset.manifest import Record
from data_tools.io import migrations
from data_tools.io.files import compute_digest


def read_fixture(version, path):
    return json.loads((Path(__file__).parents[1] / "fixtures" / f"format_{version}" / path).read_bytes())


def test_the_stored_label_orders_match_the_label_schema():
    assert list(migrations.FORMAT_1_LABELS) == PARENT_OUTPUT_LABELS.tolist()
    assert list(migrations.FORMAT_2_LABELS) == OUTPUT_LABELS.tolist()


@pytest.mark.parametrize("version", [1, 2])
def test_a_migrated_record_round_trips_and_keeps_each_labels_volume(version):
    manifest = read_fixture(version, "data/manifest.json")
    migrated = migrations.migrate_manifest(manifest)["splits"]["train"][0]
    record = Record.from_json(migrated)
    assert record.to_json() == migrated
    labels = list(getattr(migrations, f"FORMAT_{version}_LABELS"))
    expected = manifest["splits"]["train"][0]["volumes"]["labels"]
    assert record.get_regional_volumes("labels").ml_by_label[labels].tolist() == expected


@pytest.mark.parametrize("kind", ["ageing", "denoiser"])
def test_format_1_metadata_gets_every_key_of_format_2(kind):
    old, new = (read_fixture(version, f"{kind}/saved_model/assets.extra/dani.json") for version in (1, 2))
    assert migrations.migrate_model_metadata(old).keys() == new.keys()


@pytest.mark.parametrize(("version", "expected"), [(1, 1.0), (2, 1.7)])
def test_only_the_history_gain_of_format_1_is_reset(version, expected):
    metadata = read_fixture(version, "ageing/saved_model/assets.extra/dani.json")
    metadata["pace"]["gain"] = 1.7
    assert migrations.migrate_model_metadata(metadata)["pace"]["gain"] == expected


def test_unsalted_subject_digests_are_salted():
    content = migrations.migrate_training_subjects([compute_digest("a")])
    assert content["hashes"] == [compute_digest(content["salt"], compute_digest("a"))]
