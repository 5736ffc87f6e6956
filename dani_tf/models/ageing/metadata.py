"""An ageing model's metadata: everything that is needed to use it but its weights. It holds no subject's id or row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any, Self

import numpy as np

from dani_tf.models.ageing.settings import TrainSettings
from dani_tf.progression.logistic_regressors import LogisticCurves, fit_cross_sectional_curves
from dani_tf.progression.prediction_intervals import ConformalTable, IntervalCalibration
from dani_tf.progression.provenance import describe_rates_without_prior
from dani_tf.progression.rate_factor_progression import LogisticProgression, RateFactorProgression, RateTableProgression
from dani_tf.progression.rate_file import select_edited_rows
from dani_tf.progression.rate_table import HEALTHY_DIAGNOSIS, RateTable
from dani_tf.progression.records import compute_intracranial_fractions, compute_typical_rates, has_follow_ups
from dani_tf.progression.subject_effects import RateFactorModel
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.dataset.manifest import PreparedData, Record, list_follow_up_pairs
from data_tools.errors import DaniError, require
from data_tools.io.files import compute_digest
from data_tools.preprocessing.reference_space import ReferenceSpace

AGE_MARGIN_YEARS = 5
# An age or a follow-up interval is covered by the training cohort if this many subjects reach it.
_MIN_COVERING_SUBJECTS = 5
_MIN_CROSS_SECTIONAL_SUBJECTS = 30
NO_CRITERION_WARNING = (
    "With --norequire_learning, nothing checks that the model has learnt. Its results may mean nothing."
)


@dataclass(frozen=True, eq=False)
class ModelMetadata:
    """An ageing model's metadata. Ages and intervals are in years.

    Attributes:
        subject_counts: The number of training subjects in `all`, and with each diagnosis.
        age_range: The range of the training subjects' ages.
        covered_ages: The range of ages that at least five training subjects reach.
        covered_years: The follow-up interval that at least five training subjects reach.
        normative_curves: The training subjects' fractions of intracranial volume, in the order of `space.regions`.
        typical_rates: Their yearly changes of log volume, in the same order.
        training_scan_hashes: `compute_scan_hash` of each training scan.
        conformal_tables: The calibrated prediction limits, by `format_table_key`.
        age_bins: DANI-Net's `AgeBins`, as JSON.
        rate_table: The rate of each region. Without a table, the network determines the amount of change.
        median_ml: The training subjects' median millilitres by label (256,).
        provenance: The provenance of the rates, for each diagnosis that the model supports. Format 1 has none.
        prior_name: A noun phrase for the prior of the rates, if they had one.
    """

    dani_version: str
    settings: dict[str, Any]
    space: ReferenceSpace
    subject_counts: dict[str, int]
    scan_count: int
    age_range: tuple[float, float]
    covered_ages: tuple[float, float]
    covered_years: float
    has_follow_ups: bool
    normative_curves: LogisticCurves
    typical_rates: Sequence[float]
    rate_factor_model: RateFactorModel
    training_scan_hashes: Sequence[str]
    origin: str = "Trained by its user."
    steps: int = 0
    minutes: float = 0.0
    conformal_tables: dict[str, ConformalTable] = field(default_factory=dict)
    age_bins: dict[str, list[float]] = field(default_factory=dict)
    is_calibrated: bool = True
    rate_table: RateTable | None = None
    median_ml: np.ndarray | None = None
    provenance: dict[str, str] = field(default_factory=dict)
    prior_name: str = ""

    @classmethod
    def from_cohort(cls, data: PreparedData, settings: TrainSettings, *, impute_diagnoses: bool = True) -> Self:
        """Describe the `train` split of `data`. `impute_diagnoses` is as in `describe_rates_without_prior`."""
        subjects = data.group_by_subject("train")
        records = data.splits["train"]
        regions = data.space.regions
        first_ages, last_ages = (sorted(visits[index].age for visits in subjects) for index in (0, -1))
        rank = min(_MIN_COVERING_SUBJECTS, len(subjects))
        pairs_by_subject = list(map(list_follow_up_pairs, subjects))
        horizons = sorted(max((b.age - a.age for a, b in pairs), default=0) for pairs in pairs_by_subject)
        is_longitudinal = has_follow_ups(subjects)
        # A forecast starts from a diagnosis, so one that occurs only at a subject's last visit is not counted.
        diagnoses_by_subject = [
            {record.diagnosis for record in [baseline for baseline, _ in pairs if is_longitudinal] or visits}
            for visits, pairs in zip(subjects, pairs_by_subject, strict=True)
        ]
        counts = {name: sum(name in diagnoses for diagnoses in diagnoses_by_subject) for name in DIAGNOSES}
        counts = {name: count for name, count in counts.items() if count}
        return cls(
            dani_version=version("dani"),
            settings=settings.to_json(),
            space=data.space,
            subject_counts={"all": len(subjects)} | counts,
            scan_count=len(records),
            age_range=(math.floor(first_ages[0]), math.ceil(last_ages[-1])),
            covered_ages=(math.floor(first_ages[rank - 1]), math.ceil(last_ages[-rank])),
            covered_years=round(horizons[-rank], 1),
            has_follow_ups=is_longitudinal,
            normative_curves=fit_cross_sectional_curves(
                subjects, lambda record: compute_intracranial_fractions(record, regions)
            ),
            typical_rates=compute_typical_rates(subjects, regions).tolist(),
            rate_factor_model=RateFactorModel.fit(subjects, settings.covariates),
            training_scan_hashes=sorted({compute_scan_hash(record) for record in records}),
            provenance=describe_rates_without_prior(subjects, counts, impute_diagnoses=impute_diagnoses),
        )

    @cached_property
    def progression(self) -> RateFactorProgression:
        """The model's `ProgressionModel`."""
        if self.rate_table is None:
            return LogisticProgression(self.rate_factor_model, self.interval_calibration, self.age_range)
        return RateTableProgression(self.rate_factor_model, self.interval_calibration, self.rate_table)

    @property
    def interval_calibration(self) -> IntervalCalibration:
        reason = ""
        if self.settings["generator"] != "deforming":
            reason = "Intervals are calibrated for the `fast` preset only."
        elif not self.is_calibrated:
            reason = "Training was stopped before it had calibrated the model. Run the same `dani train` again."
        elif not self.has_follow_ups:
            reason = "The model was trained without follow-ups, so its errors over time are unknown."
        return IntervalCalibration(self.conformal_tables, self.space.aligned, reason)

    @property
    def diagnoses(self) -> list[str]:
        return list(self.provenance) or [name for name in DIAGNOSES if name in self.subject_counts]

    @property
    def warnings(self) -> list[str]:
        """The reasons why the model's forecasts may be invalid."""
        warnings = [] if self.settings["require_learning"] else [NO_CRITERION_WARNING]
        if self.has_follow_ups or self.prior_name:
            return warnings
        if (count := self.subject_counts["all"]) < _MIN_CROSS_SECTIONAL_SUBJECTS:
            warnings.append(f"The model learnt from one visit of only {count} people, too few to show how brains age.")
        if any(self.progression.predict_ventricle_change(*self.age_range, name) <= 0 for name in self.diagnoses):
            warnings.append(
                "In the model's training cohort the ventricles do not grow with age, so its forecasts do not show "
                "ageing."
            )
        return warnings

    def format_provenance(self, diagnoses: Sequence[str]) -> str:
        """Return the provenance of the rates of `diagnoses`, without repeated sentences."""
        return " ".join(dict.fromkeys(self.provenance[name] for name in diagnoses if name in self.provenance))

    def check_diagnosis(self, diagnosis: str) -> None:
        require(
            diagnosis in self.diagnoses,
            f"This model has rates for {', '.join(self.diagnoses)} only, so it cannot simulate {diagnosis}. "
            + (
                "Give rows for it with --rates, or leave --model out to use the bundled model."
                if self.rate_table
                else f"Train one on a cohort that follows people with {diagnosis}, or leave --model out."
            ),
        )

    def get_age_range(self, diagnosis: str) -> tuple[float, float]:
        """Return the range of ages at which the model has rates for `diagnosis`."""
        return self.progression.get_age_range(diagnosis)

    def check_age(self, age: float, diagnosis: str) -> None:
        low, high = self.get_age_range(diagnosis)
        require(
            low - AGE_MARGIN_YEARS <= age <= high + AGE_MARGIN_YEARS,
            f"Age {age:g} is more than {AGE_MARGIN_YEARS} years outside this model's range of {low:g}-{high:g} for "
            f"{diagnosis}. Give --extrapolate to simulate it all the same.",
        )

    def override_rates(self, user_rates: RateTable) -> Self:
        """Return this metadata with the edited rows of `user_rates`, which invalidate the calibrated intervals."""
        if self.rate_table is None:
            raise DaniError(
                "--rates needs a model that has a table of rates: the bundled one, or `fast` on whole heads."
            )
        edited_rates = select_edited_rows(user_rates, self.rate_table)
        if not edited_rates.rows:
            return self
        rate_table = replace(edited_rates, base_table=self.rate_table)
        rate_table.check_consistency(np.asarray(self.median_ml))
        provenance = {
            name: f"The rates for {name} are the user's own, from --rates, for {len(rows)} of the regions. The others "
            f"are the model's for {name if name in self.diagnoses else HEALTHY_DIAGNOSIS}."
            for name, rows in edited_rates.rows.items()
        }
        return replace(self, rate_table=rate_table, provenance=self.provenance | provenance, conformal_tables={})

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": "ageing",
            "dani_version": self.dani_version,
            "settings": self.settings,
            "space": self.space.to_json(),
            "people": self.subject_counts,
            "scans": self.scan_count,
            "age_range": self.age_range,
            "covered_ages": self.covered_ages,
            "covered_years": self.covered_years,
            "has_follow_ups": self.has_follow_ups,
            "norms": self.normative_curves.to_json(),
            "typical_rates": self.typical_rates,
            "pace": self.rate_factor_model.to_json(),
            "seen": self.training_scan_hashes,
            "origin": self.origin,
            "steps": self.steps,
            "minutes": self.minutes,
            "intervals": {key: table.to_json() for key, table in self.conformal_tables.items()},
            "bins": self.age_bins,
            "is_calibrated": self.is_calibrated,
            "rates": self.rate_table.to_json() if self.rate_table else None,
            "typical_ml": None if self.median_ml is None else self.median_ml.round(3).tolist(),
            "evidence": self.provenance,
            "started_from": self.prior_name,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Read `content` of the current format, as `migrate_model_metadata` returns it."""
        return cls(
            dani_version=content["dani_version"],
            settings=content["settings"],
            space=ReferenceSpace.from_json(content["space"]),
            subject_counts=content["people"],
            scan_count=content["scans"],
            age_range=tuple(content["age_range"]),
            covered_ages=tuple(content["covered_ages"]),
            covered_years=content["covered_years"],
            has_follow_ups=content["has_follow_ups"],
            normative_curves=LogisticCurves.from_json(content["norms"]),
            typical_rates=content["typical_rates"],
            rate_factor_model=RateFactorModel.from_json(content["pace"]),
            training_scan_hashes=content["seen"],
            origin=content["origin"],
            steps=content["steps"],
            minutes=content["minutes"],
            conformal_tables={key: ConformalTable.from_json(table) for key, table in content["intervals"].items()},
            age_bins=content["bins"],
            is_calibrated=content["is_calibrated"],
            rate_table=RateTable.from_json(content["rates"]) if content["rates"] else None,
            median_ml=np.array(content["typical_ml"]) if content["typical_ml"] else None,
            provenance=content["evidence"],
            prior_name=content["started_from"],
        )


def compute_scan_hash(record: Record) -> str:
    """Compute the one-way hash by which a model recognises a training scan."""
    return compute_digest("seen", record.fingerprint)[:12]
