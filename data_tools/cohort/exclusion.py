"""Exclusion rules: `--exclude`, and the `excluded.csv` that applies them to every later run into a directory."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from data_tools.cohort.cohort import Cohort, Exclusion, ExclusionRule, Visit
from data_tools.cohort.values import format_count
from data_tools.errors import require
from data_tools.io.csv_writer import write_csv
from data_tools.io.files import PathLike, compute_digest, lock_directory
from data_tools.io.migrations import LEGACY_EXCLUSION_REASON, migrate_exclusion_rows

_RULE_FILE_NAME = "excluded.csv"
_REASON = f"It was named in --exclude. To include it again, delete its row from {_RULE_FILE_NAME}."


def read_exclusion_rules(directory: Path) -> list[ExclusionRule]:
    """Read the rules saved in `directory`. There are none unless it is an output directory of dani."""
    rule_path, exclusion_path = directory / _RULE_FILE_NAME, directory / "left_out.csv"
    if not any(directory.glob(".dani-*")) or not (rule_path.exists() or exclusion_path.is_file()):
        return []
    from data_tools.cohort.spreadsheet import read_rows  # It imports pandas, which a single scan does not need.

    rows = []
    if rule_path.exists():
        rows = read_rows(rule_path, ("subject", "path"))
    elif f",{LEGACY_EXCLUSION_REASON}\n".encode() in exclusion_path.read_bytes():
        rows = migrate_exclusion_rows(read_rows(exclusion_path, ("subject", "source", "reason")))
    return [ExclusionRule.from_row(row) for row in rows]


def save_exclusion_rules(output_directory: Path, rules: Iterable[ExclusionRule]) -> None:
    """Add `rules` to the `excluded.csv` in `output_directory`. The file is written only if it gains a row."""
    rule_path = output_directory / _RULE_FILE_NAME
    if new_rules := dict.fromkeys(rules):
        with lock_directory(output_directory, "exclusions", wait=True):
            saved_rules = dict.fromkeys(read_exclusion_rules(output_directory))
            if not rule_path.exists() or new_rules.keys() - saved_rules.keys():
                write_csv(rule_path, map(ExclusionRule.to_row, saved_rules | new_rules))


def _iterate_path_suffixes(path: Path) -> Iterator[str]:
    """Yield `a/b/c.nii`, `b/c.nii` and `c.nii` for the path `a/b/c.nii`."""
    return (Path(*path.parts[start:]).as_posix() for start in range(len(path.parts)))


def _build_opaque_name(subject: str, path: Path) -> str:
    return f"{subject}/{path.name}#{compute_digest(path.as_posix())[:6]}"


def build_shareable_names(subjects_by_path: Mapping[Path, str]) -> dict[Path, str]:
    """Map each scan to a name that `--exclude` accepts and that holds no directory name: its file name, if unique."""
    counts = Counter([*set(subjects_by_path.values()), *(path.name for path in subjects_by_path)])
    return {
        path: path.name if counts[path.name] == 1 else _build_opaque_name(subject, path)
        for path, subject in subjects_by_path.items()
    }


def _list_scan_names(subject: str, session: str, path: Path) -> set[str]:
    """List every name by which `--exclude` may identify a scan."""
    session_names = [session, f"{subject}/{session}"] if session else []
    return {*_iterate_path_suffixes(path), *session_names, _build_opaque_name(subject, path)}


def _list_name_variants(name: str) -> list[str]:
    """List `name` as typed, as a POSIX path, and as an absolute path with and without its last symlink resolved."""
    path = Path(os.path.expanduser(name.replace("\\", "/")))  # noqa: PTH111 (Path raises on an unknown ~user)
    return [name, path.as_posix(), (path.parent.resolve() / path.name).as_posix(), path.resolve().as_posix()]


def _build_rule(visit: Visit) -> ExclusionRule:
    return ExclusionRule(visit.subject, visit.session, f"{visit.age:.2f}", str(visit.path))


def exclude_scans(cohort: Cohort, names: Sequence[PathLike]) -> Cohort:
    """Move the scans and subjects in `names` to `cohort.exclusions`. No other visit's age or split changes.

    The `cohort.csv` of an output directory is also subject to that directory's rules, which `names` may repeat.
    """
    if cohort.source and cohort.source.name == "cohort.csv":
        cohort = replace(apply_saved_exclusions(cohort, cohort.source.parent), exclusion_rules=())
    if not names:
        return cohort
    subjects = {visit.subject for visit in cohort.visits}
    rules_by_name = defaultdict(list)
    for visit in cohort.visits:
        for name in _list_scan_names(visit.subject, visit.session, visit.path):
            rules_by_name[name].append(_build_rule(visit))
    saved_rules_by_name = defaultdict(list)
    for rule in read_exclusion_rules(cohort.source.parent) if cohort.source else ():
        for name in {rule.subject, *_list_scan_names(rule.subject, rule.session, Path(rule.path))}:
            saved_rules_by_name[name].append(rule)
    excluded_names = {
        name
        for exclusion in cohort.exclusions
        for name in (exclusion.subject, *_iterate_path_suffixes(Path(exclusion.source)))
    }
    rules = []
    for name in map(str, names):
        if name in subjects:
            rules.append(ExclusionRule(name))
            continue
        variants = _list_name_variants(name)
        matches = next(filter(None, map(rules_by_name.get, variants)), [])
        require(
            len(matches) <= 1,
            f"--exclude names {name!r}, which fits {len(matches)} scans. Give the whole path, or SUBJECT/SESSION.",
        )
        matches = matches or next(filter(None, map(saved_rules_by_name.get, variants)), [])
        require(
            matches or not excluded_names.isdisjoint(variants),
            f"--exclude names {name!r}, which is no subject or scan of {cohort.source}. "
            "Give a subject, or a path as `dani cohort` writes it in cohort.csv.",
        )
        rules += matches
    return _apply_rules(cohort, rules, "--exclude")


def apply_saved_exclusions(cohort: Cohort, output_directory: PathLike) -> Cohort:
    """Apply the rules that earlier runs saved in `output_directory`, and print the number of scans they exclude."""
    directory = Path(output_directory).expanduser().resolve()
    rule_path = directory / _RULE_FILE_NAME
    result = _apply_rules(cohort, read_exclusion_rules(directory), str(rule_path))
    if scan_count := len(cohort.visits) - len(result.visits):
        message = f"Excluded {format_count(scan_count, 'scan')} that an earlier run excluded. See {rule_path}."
        print(message, file=sys.stderr)
    return result


def _strip_directory(rule: ExclusionRule) -> ExclusionRule:
    return replace(rule, path=Path(rule.path).name)


def _apply_rules(cohort: Cohort, rules: Sequence[ExclusionRule], origin: str) -> Cohort:
    """Move the visits that match `rules` to `cohort.exclusions`. `origin` names the rules in an error message.

    A rule whose path does not exist may be of a scan that moved, so it matches by subject, session, age and file name.
    """
    if not rules:
        return cohort
    subjects = {rule.subject for rule in rules if not rule.path}
    paths = {Path(rule.path) for rule in rules}
    stale_rules = {_strip_directory(rule) for rule in rules if not Path(rule.path).exists()}
    visits = []
    exclusions = []
    for visit in cohort.visits:
        if visit.subject in subjects or visit.path in paths or _strip_directory(_build_rule(visit)) in stale_rules:
            exclusions.append(Exclusion(visit.subject, str(visit.path), _REASON))
        else:
            visits.append(visit)
    require(visits, f"{origin} leaves no scan of {cohort.source}.")
    return replace(
        cohort,
        visits=tuple(visits),
        original_visits=cohort.original_visits or cohort.visits,
        exclusions=(*exclusions, *cohort.exclusions),
        exclusion_rules=(*cohort.exclusion_rules, *rules),
    )
