"""The SVG line chart."""

from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dani_tf.reports.line_chart import Series, compute_ticks, render_line_chart


@given(st.floats(-2000, 2000), st.floats(1e-3, 1000))
def test_there_are_a_few_ticks_inside_the_range(low, width):
    ticks = compute_ticks(low, low + width)
    assert 2 <= len(ticks) <= 6
    assert ticks.min() >= low - 1e-9
    assert ticks.max() <= low + width + 1e-9


def test_a_marker_lies_at_the_ticks_of_its_values_and_a_label_stays_text():
    label = "What if <script>&"
    series = Series("markers", [60, 70, 75, 80], [10, 20, np.nan, 50], "black", label)
    root = ElementTree.fromstring(render_line_chart({"Ventricles": [series]}, (58, 82), "Age"))
    panel, legend = root.findall("{*}g")
    texts = {text.text: text for text in panel.findall("{*}text")}
    _, marker, _ = panel.findall("{*}circle")
    assert float(marker.get("cx")) == pytest.approx(float(texts["70"].get("x")))
    # A tick's text is set 3 points below it.
    assert float(marker.get("cy")) == pytest.approx(float(texts["20"].get("y")) - 3)
    assert legend.find("{*}text").text == label
