"""The blinded rating study: a deck, its key, and the summary of the raters' files."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dani_tf.reports.synthesis import write_rating_page, write_ratings_report
from data_tools.cohort.spreadsheet import read_rows
from data_tools.cohort.values import is_missing, try_parse_number
from data_tools.errors import require
from data_tools.io.csv_writer import write_csv
from data_tools.io.files import PathLike, claim_output_directory, lock_directory, write_json
from data_tools.io.image_reader import resolve_existing_path
from data_tools.options import convert_to_tuple

_KINDS = ("real", "synthetic")
_SCORES = range(1, 6)


def write_rating_study(output_directory: Path, real: np.ndarray, synthetic: np.ndarray, seed: int) -> int:
    """Write `study/deck.html`, with equal counts of both kinds, and `key.csv` outside it. Return the deck's size.

    Slice names are unique to a deck. The key retains those of earlier decks, which raters may still be using.
    """
    count_per_kind = min(len(real), len(synthetic))
    slices = np.concatenate([real[:count_per_kind], synthetic[:count_per_kind]])
    # The order depends on the slices' content, so it cannot be derived from the seed.
    deck_hash = hashlib.sha256(slices.tobytes() + str(seed).encode()).hexdigest()
    order = np.random.default_rng(int(deck_hash[8:], 16)).permutation(2 * count_per_kind)
    names = [f"deck{deck_hash[:8]}_{index + 1}" for index in range(2 * count_per_kind)]
    path = output_directory / "key.csv"
    key = (_read_key(path) if path.exists() else {}) | {
        name: _KINDS[index // count_per_kind] for name, index in zip(names, order, strict=True)
    }
    write_csv(path, ({"slice": name, "kind": kind} for name, kind in key.items()))
    write_rating_page(output_directory / "study" / "deck.html", names, slices[order])
    return 2 * count_per_kind


def _read_key(path: Path) -> dict[str, str]:
    key = {row["slice"].lower(): row["kind"].lower() for row in read_rows(path, ("slice", "kind"))}
    require(
        set(key.values()) <= set(_KINDS),
        f"{path} is not a key of `dani synthesize sample`: each kind is real or synthetic.",
    )
    return key


def summarise_ratings(ratings: Sequence[PathLike], key: PathLike, out: PathLike) -> Path:
    """Compute each rater's histogram and mean score, for real and for synthetic slices.

    Args:
        ratings: The files that raters saved from the deck, one for each rater.
        key: The `key.csv` that `sample_slices` wrote with the deck.
        out: The output directory.

    Returns:
        The path of `report.html`. `metrics.json` is in the same directory.

    Example:
        >>> summarise_ratings(["first.csv", "second.csv"], "drawn/key.csv", "rated")
    """
    files = list(dict.fromkeys(map(resolve_existing_path, convert_to_tuple("ratings", ratings))))
    key_path = resolve_existing_path(key)
    require(files, "Give at least one file of ratings, as the deck saves it.")
    kinds = _read_key(key_path)
    scores = [_read_ratings(file, kinds, key_path) for file in files]
    stems = [file.stem for file in files]
    names = [stem if stems.count(stem) == 1 else f"{stem} ({number})" for number, stem in enumerate(stems, 1)]
    metrics = {
        "raters": {
            name: {kind: _summarise_scores(rater_scores[kind]) for kind in _KINDS}
            for name, rater_scores in zip(names, scores, strict=True)
        },
        "overall": {
            kind: _summarise_scores([score for rater_scores in scores for score in rater_scores[kind]])
            for kind in _KINDS
        },
    }
    output_directory = claim_output_directory(out, "synthesize ratings", inputs=[*files, key_path])
    with lock_directory(output_directory):
        write_json(output_directory / "metrics.json", metrics)
        write_ratings_report(output_directory / "report.html", metrics)
    return output_directory / "report.html"


def _read_ratings(path: Path, kinds: dict[str, str], key_path: Path) -> dict[str, list[int]]:
    ratings: dict[str, int] = {}
    for row in read_rows(path, ("slice", "rating")):
        name = row["slice"].lower()
        score = try_parse_number(row["rating"])
        require(name in kinds, f"{path} rates the slice {name!r}, which is not in {key_path}. Give that deck's key.")
        if not is_missing(row["rating"]):
            require(score in _SCORES, f"{path}: a rating is a whole number from 1 to 5. {name} has {row['rating']!r}.")
            require(
                ratings.setdefault(name, int(score or 0)) == score,
                f"{path} rates {name} twice. Give each rater a file.",
            )
    require(ratings, f"{path} holds no rating.")
    return {kind: [score for name, score in ratings.items() if kinds[name] == kind] for kind in _KINDS}


def _summarise_scores(scores: list[int]) -> dict[str, Any]:
    mean = float(np.mean(scores)) if scores else None
    return {"slices": len(scores), "mean": mean, "counts": [scores.count(score) for score in _SCORES]}
