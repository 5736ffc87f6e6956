"""The content of the pages, in a browser. The viewer and the QC page have separate tests."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from browser import (
    HTML_INJECTION,
    assert_well_formatted,
    press_keys,
    read_pane_pixels,
    read_table_cells,
    wait_until_idle,
)
from PIL import Image
from playwright.sync_api import expect

import dani_tf
from dani_tf.reports import volume_curves
from dani_tf.reports.page import format_fixed, format_signed


@pytest.fixture(scope="module")
def simulated_cohort(once, slices, slice_run):
    """Three subjects, simulated by a calibrated model. The first has one scan at 1.5 T, and then two at 3 T."""

    def build_outputs(directory):
        directory.mkdir()
        rows = pd.read_csv(slices / "cohort.csv").drop(columns="labels")
        rows = rows[rows["subject"].str[-3:].isin(["070", "071", "072"])][:7]
        rows["path"] = [slices / path for path in rows["path"]]
        rows["subject"] = [HTML_INJECTION] * 3 + ["p10"] * 3 + ["p9"]
        rows["field_strength"] = [1.5] + [3.0] * 6
        rows.to_csv(directory / "cohort.csv", index=False)
        settings = dani_tf.SimulateSettings(years=(1, 2, 10), what_if=("AD",), extrapolate=True)
        cohort = dani_tf.read_cohort(directory / "cohort.csv")
        dani_tf.simulate_cohort(cohort, directory / "out", model=slice_run, settings=settings)

    return once("simulated_pages", build_outputs)


@pytest.fixture
def subject_page(open_page, simulated_cohort):
    page = open_page(simulated_cohort / "out" / "report.html")
    page.get_by_role("link", name=HTML_INJECTION).click()
    expect(page.locator("h1")).to_contain_text(HTML_INJECTION)
    return wait_until_idle(page)


def read_captions(page):
    return [" ".join(text.split()) for text in page.locator(".stage figcaption").all_inner_texts()]


def test_real_scans_are_marked_as_real_and_one_at_another_field_strength_is_not_used(subject_page, simulated_cohort):
    _, earlier, latest = pd.read_csv(simulated_cohort / "cohort.csv")["age"][:3]
    expect(subject_page.locator(".answer")).to_contain_text("from 1 earlier scan,")
    expect(subject_page.locator("body")).to_contain_text("at another field strength were not used")
    expect(subject_page.locator(".tick.real")).to_have_text([f"{earlier:.4g}", f"{latest:.4g}"])
    forecast, what_if = read_captions(subject_page)
    assert forecast.startswith(f"Simulated Age {latest + 10:.4g} · Forecast")
    assert "· What if AD" in what_if
    assert (read_pane_pixels(subject_page, 0) != read_pane_pixels(subject_page, 1)).any()
    press_keys(subject_page, "c", *["ArrowLeft"] * 3)
    views = []
    for age in (latest, earlier):
        for caption in read_captions(subject_page):
            assert caption.startswith(f"Real scan Age {age:.4g}")
            assert not re.search("Forecast|What if", caption)
        views.append(read_pane_pixels(subject_page).ravel())
        press_keys(subject_page, "ArrowLeft")
    assert 0.97 < np.corrcoef(views)[0, 1] < 0.9999


def test_ticks_are_positioned_by_age_and_the_slider_snaps_to_them(subject_page):
    ticks = subject_page.locator(".tick")
    ages = np.array(ticks.all_text_contents(), float)
    positions = np.array(ticks.evaluate_all("ticks => ticks.map(tick => tick.getBoundingClientRect().x)"))
    assert len(ages) == 5
    np.testing.assert_allclose(
        (positions - positions[0]) / np.ptp(positions), (ages - ages[0]) / np.ptp(ages), atol=0.005
    )
    slider = subject_page.get_by_role("slider", name="Age")
    slider.click(position={"x": positions[3] - positions[0] + 40, "y": 8})
    assert float(wait_until_idle(subject_page) and slider.input_value()) == pytest.approx(ages[3], abs=0.01)
    press_keys(subject_page, "ArrowLeft")
    assert f"Age {ages[2]:g} " in read_captions(subject_page)[0]
    press_keys(subject_page, "p")
    expect(subject_page.locator(".stage .badge").first).to_have_text("Real scan")


def test_the_controls_match_the_image_after_back_and_forward(subject_page):
    press_keys(subject_page, "c", "ArrowLeft", "l")
    subject_page.get_by_role("link", name="The whole cohort").click()
    expect(subject_page.locator("h1")).to_have_text("Simulated ageing of 3 people")
    for navigate in (subject_page.go_back, subject_page.go_forward, subject_page.go_back):
        navigate()
    image = read_pane_pixels(subject_page)
    age = float(subject_page.get_by_role("slider", name="Age").input_value())
    assert f"Age {age:.4g} " in read_captions(subject_page)[0]
    boxes = [subject_page.get_by_label(name, exact=True).is_checked() for name in ("Change", "Labels")]
    assert boxes[0] == subject_page.locator(".key").is_visible()
    # Setting the state to the values of the controls must not change the image.
    subject_page.evaluate("([change, labels]) => viewer.setState({change, labels})", boxes)
    np.testing.assert_array_equal(read_pane_pixels(subject_page), image)


def test_calibrated_intervals_are_labelled_and_the_rows_without_any_are_named(subject_page, simulated_cohort):
    rows = pd.read_csv(simulated_cohort / "out" / "forecast.csv")[:6]
    assert list(rows["ventricles_ml_low"].notna()) == [True, True, False, False, False, False]
    expect(subject_page.locator("#intervals")).to_have_count(0)
    expect(subject_page.locator("#volumes th").nth(1)).to_contain_text("90% interval")
    expect(subject_page.locator("#volumes")).to_contain_text(
        "{:.2f} to {:.2f}".format(*rows.loc[0, ["ventricles_ml_low", "ventricles_ml_high"]])
    )
    expect(subject_page.locator("body")).not_to_contain_text("No intervals")
    expect(subject_page.locator(".no-intervals", has_text="years ahead only")).to_contain_text(
        f"There is no interval at {rows['target_age'][2]:.4g}."
    )
    expect(subject_page.locator("body")).to_contain_text("not causal claims")
    assert_well_formatted(subject_page)
    assert Image.open(next((simulated_cohort / "out").glob("p9*/ageing.gif"))).n_frames == 4


def test_the_index_gives_each_start_change_and_rate_and_sorts_by_any_column(open_page, simulated_cohort):
    page = open_page(simulated_cohort / "out" / "report.html")
    start = pd.read_csv(next((simulated_cohort / "out").glob("p10*/measured.csv")))["ventricles_ml"].iloc[-1]
    end = pd.read_csv(simulated_cohort / "out" / "forecast.csv").query("subject == 'p10'")["ventricles_ml"].iloc[2]
    (row,) = (row for row in read_table_cells(page, "#people") if row[0] == "p10")
    assert row[8:11] == [f"{start:.2f}", f"{100 * (end / start - 1):+.1f}", f"{100 * ((end / start) ** 0.1 - 1):+.2f}"]
    headings = page.locator("#people th button")
    headings.first.click()
    assert [row[0] for row in read_table_cells(page, "#people")][1:] == ["p9", "p10"]
    for column in range(2, headings.count() - 1):
        for is_descending in (False, True):
            headings.nth(column).dispatch_event("click")
            values = [float(row[column]) for row in read_table_cells(page, "#people")]
            assert values == sorted(values, reverse=is_descending)
    assert_well_formatted(page)


def test_the_viewer_says_which_ages_it_omits(dani, open_page, table_of, slice_run, tmp_path, monkeypatch):
    monkeypatch.setattr("dani_tf.reports.simulation.MAX_AGES", 3)
    scan = tmp_path / "in" / table_of([70])[0]["path"][0]
    dani("simulate", model=slice_run, input=scan, age=70, diagnosis="CN", years="1,2,3,4,5", out=tmp_path / "out")
    page = open_page(tmp_path / "out" / "report.html")
    expect(page.locator(".tick")).to_have_text(["70", "71", "73", "75"])
    expect(page.locator("#unshown")).to_contain_text("2 ages: 72, 74.")


def test_a_chart_spans_its_forecast_and_marks_only_the_years_beyond_the_follow_ups(slices, slice_run, monkeypatch):
    monkeypatch.setattr(volume_curves, "render_line_chart", lambda panels, x_range, x_label: (panels, x_range))

    def build_chart(years):
        scan = slices / "t1" / "phantom5n070_1.nii.gz"
        simulation = dani_tf.simulate_scan(scan, age=70, diagnosis="CN", model=slice_run, years=years)
        panels, x_range = volume_curves.render_volume_curves(simulation, ["ventricles"])
        return x_range, [series.label for series in panels["Ventricles (mL)"] if "follow" in series.label]

    span, labels = build_chart(10)
    assert span == (69, 81)
    assert len(labels) == 1
    assert build_chart(1)[1] == []


def test_the_bundled_models_pages_give_centiles_and_evidence_and_stand_alone(dani, open_page, head, tmp_path):
    (tmp_path / "one.csv").write_text(f"subject,path,age,diagnosis\np,{head},60,MCI\n")
    dani("simulate", cohort=tmp_path / "one.csv", years=5, out=tmp_path / "out")
    page = open_page(tmp_path / "out" / "report.html")
    expect(page.locator("h1")).to_have_text("Simulated ageing of 1 person")
    (measured,) = (tmp_path / "out").glob("*/measured.csv")
    assert float(read_table_cells(page, "#people")[0][10]) == pd.read_csv(measured)["ventricles_centile"].item()
    assert_well_formatted(page)
    assert_well_formatted(open_page(measured.with_name("report.html")))
    page = open_page(shutil.copy(measured.with_name("report.html"), tmp_path / "moved.html"))
    for phrase in ("published group rates", "on a guess", "published spread", "centile", "IXI", "Left hippocampus"):
        expect(page.locator("body")).to_contain_text(phrase)
    assert read_pane_pixels(page).max() > 150
    # This model has no longitudinal subjects, so its chart has no follow-up span.
    assert "follow" not in measured.with_name("volumes.svg").read_text()


def test_the_change_pages_link_both_ways_and_warn_of_another_field_strength(dani, open_page, table_of, tmp_path):
    rows, table = table_of([70])
    rows.assign(subject=HTML_INJECTION, field_strength=[3.0, 3.0, 1.5]).to_csv(table, index=False)
    dani("change", "--aligned", cohort=table, out=tmp_path / "out")
    page = open_page(tmp_path / "out" / "report.html")
    other_scanner, same = read_table_cells(page, "#pairs")
    assert other_scanner[7] == format_fixed(None)
    assert float(same[7]) > 0
    assert_well_formatted(page)
    page.get_by_role("link", name=HTML_INJECTION).first.click()
    expect(page.locator("h1")).to_contain_text(HTML_INJECTION)
    expect(page.locator(".notice", has_text="field strength differs")).to_be_visible()
    expect(page.locator(".answer")).to_contain_text(re.compile(r"Grew:[^.]*ventricles"))
    expect(page.locator(".viewer")).to_contain_text("grew")
    expect(page.locator("[data-part=readout]")).to_contain_text(". The map here: ")
    press_keys(wait_until_idle(page), "c")
    after = read_pane_pixels(page)
    press_keys(page, "ArrowLeft")
    assert read_captions(page)[0].startswith("Real scan Before")
    assert (read_pane_pixels(page) != after).any()
    assert_well_formatted(page)
    page.get_by_role("link", name="The whole cohort").click()
    expect(page.locator("h1")).to_have_text("Change in 2 pairs of visits")


def test_no_number_is_a_negative_zero_or_a_nan():
    assert [format_signed(-0.004), format_fixed(-0.004), format_signed(np.nan), format_fixed(None)] == [
        "+0.0",
        "0.0",
        "\N{EN DASH}",
        "\N{EN DASH}",
    ]


def test_the_evaluation_page_states_its_conclusion_and_marks_the_best_scores(
    dani, open_page, slice_data, slice_run, tmp_path
):
    dani("evaluate", data=slice_data, model=slice_run, out=tmp_path)
    page = open_page(tmp_path / "report.html")
    expect(page.locator("#answer")).to_contain_text("the model beats a copy of the first scan")
    scores = page.locator(".scores").first
    expect(scores.locator("th")).to_have_text(
        ["Error or score", "Better is", "Model", "Copy", "Blurred copy", "One rate", "Rate by diagnosis"]
    )
    expect(scores.locator("mark")).to_have_count(scores.locator("tr").count() - 1)


def test_the_rating_page_is_blinded_and_its_csv_is_summarised(dani, open_page, samples, tmp_path):
    rating_page = shutil.copy(samples / "study" / "deck.html", tmp_path / "deck.html")
    assert not re.search(
        r"\b(real|synthetic|sample|phantom)", re.sub(r"base64,[^\"]*", "", rating_page.read_text()), re.I
    )
    kinds = list(pd.read_csv(samples / "key.csv")["kind"])
    assert kinds.count("real") == 6
    assert kinds not in (sorted(kinds), sorted(kinds, reverse=True))
    page = open_page(rating_page)
    for key in ("3", "7", "ArrowLeft", *("5" if kind == "real" else "2" for kind in kinds[:-1])):
        page.keyboard.press(key)
    expect(open_page(rating_page).locator("#progress")).to_have_text("Slice 12 of 12. 1 to go.")
    with page.expect_download() as download:
        page.keyboard.press("5" if kinds[-1] == "real" else "2")
    download.value.save_as(tmp_path / "scripted.csv")
    dani("synthesize ratings", ratings=tmp_path / "scripted.csv", key=samples / "key.csv", out=tmp_path / "out")
    last = open_page(tmp_path / "out" / "report.html").get_by_role("row").last.locator("td")
    expect(last).to_contain_text(["All", "5.00", "2.00"])
    assert_well_formatted(page)


def test_a_double_click_in_the_rating_page_rates_one_slice(open_page, samples):
    page = open_page(samples / "study" / "deck.html")
    page.get_by_role("button", name="4").dblclick()
    expect(page.locator("#progress")).to_have_text("Slice 2 of 12. 11 to go.")
    assert_well_formatted(open_page(samples / "report.html"))
