"""The Python API of `dani_tf`: introspection, argument conversion and docstrings."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import pytest

import dani_tf
from dani_tf.simulation.result import Simulation


def test_dir_lists_every_public_name():
    assert set(dani_tf.__all__) <= set(dir(dani_tf))


def test_signatures_with_deferred_imports_can_be_inspected():
    assert inspect.signature(Simulation.table).return_annotation == "pd.DataFrame"
    assert inspect.signature(dani_tf.PreparedData.open_shards).return_annotation == "Shards"


def test_scalar_setting_is_converted_to_a_tuple():
    settings = dani_tf.AtrophySettings(change="hippocampus=-5", also=Path("FLAIR.nii.gz"))
    assert settings == dani_tf.AtrophySettings(change=("hippocampus=-5",), also=("FLAIR.nii.gz",))
    assert dani_tf.SimulateSettings(years=5, what_if="AD") == dani_tf.SimulateSettings(years=[5], what_if=["AD"])
    with pytest.raises(dani_tf.DaniError, match="years takes a number"):
        dani_tf.SimulateSettings(years="five")


def test_summarise_ratings_accepts_a_single_path(tmp_path):
    (tmp_path / "key.csv").write_text("slice,kind\na,real\nb,synthetic\n")
    (tmp_path / "first.csv").write_text("slice,rating\na,5\nb,2\n")
    report_path = dani_tf.summarise_ratings(str(tmp_path / "first.csv"), tmp_path / "key.csv", tmp_path / "out")
    assert '"first"' in report_path.with_name("metrics.json").read_text()


@pytest.mark.parametrize("name", dani_tf.__all__)
def test_docstring_documents_every_parameter_and_example_matches_signature(name):
    exported = getattr(dani_tf, name)
    docstring = inspect.getdoc(exported)
    examples = doctest.DocTestParser().get_examples(docstring)
    if inspect.isfunction(exported):
        arguments = docstring.partition("Args:")[2].partition("Returns:")[0]
        assert re.findall(r"^    \**(\w+):", arguments, re.MULTILINE) == list(inspect.signature(exported).parameters)
        assert "Returns:" in docstring
        assert examples
    for node in ast.walk(ast.parse("".join(example.source for example in examples))):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in dani_tf.__all__:
            keywords = {keyword.arg: keyword.value for keyword in node.keywords}
            inspect.signature(getattr(dani_tf, node.func.id)).bind(*node.args, **keywords)
