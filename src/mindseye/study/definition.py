"""A study: rows of settings, each trained with several seeds."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from mindseye.config.settings import format_suggestion
from mindseye.errors import MindseyeError
from mindseye.storage.run_directory import read_settings_file

STUDY_FILE = "study.json"
"""In a study's output directory: the definition that it last ran with."""
THESIS_STUDY = Path(__file__).parent / "thesis.toml"
MEASURES = (
    "mean return",
    "steering jitter",
    "steering strength",
    "frames a lap",
    "wall contacts",
    "cells",
    "z under a shift",
    "z under a turn",
    "z between decisions",
    "drawing error",
)
_MAX_RUN_COUNT = 10_000

Text = Annotated[str, Meta(max_length=200)]
Seeds = Annotated[list[int], Meta(min_length=1)]


class Row(Struct, forbid_unknown_fields=True):
    """One configuration, with a run for each seed. A field that is None takes the study's value."""

    name: Text
    group: Text = ""
    published: Text = ""
    env: str | None = None
    preset: str | None = None
    seeds: Seeds | None = None
    layouts: list[str] = []
    generated: bool = False
    env_arguments: dict[str, Any] = {}
    settings_from: Text = ""
    """The name of an earlier row, whose settings this one inherits."""
    settings: dict[str, Any] = {}


class Claim(Struct, forbid_unknown_fields=True):
    """The hypothesis that `measure` is greater for the row `higher` than for the row `lower`."""

    text: Text
    higher: Text
    lower: Text
    measure: Text = MEASURES[0]


class Study(Struct, forbid_unknown_fields=True):
    """The content of a study file. `settings` apply to every row that does not override them."""

    rows: Annotated[list[Row], Meta(min_length=1)]
    title: Text = ""
    env: str = "racing"
    preset: str | None = None
    seeds: Seeds = msgspec.field(default_factory=lambda: [0])
    settings: dict[str, Any] = {}
    claims: list[Claim] = []

    def _create_directory_names(self) -> list[str]:
        """Return a slug of each row's name, with a hash of the name appended if it is empty or a duplicate."""
        names: dict[str, None] = {}
        for row in self.rows:
            name = re.sub(r"\W+", "-", row.name.casefold()).strip("-")[:60]
            if not name or name in names:
                name = f"{name or 'row'}.{hashlib.sha256(row.name.encode()).hexdigest()[:8]}"
            names[name] = None
        return list(names)

    def list_runs(self, output_directory: Path) -> list[tuple[Row, int, Path]]:
        """Return the row, the seed and the directory of each run."""
        return [
            (row, seed, output_directory / directory_name / f"seed-{seed}")
            for row, directory_name in zip(self.rows, self._create_directory_names(), strict=True)
            for seed in dict.fromkeys(row.seeds or self.seeds)
        ]


def read_study(path: Path) -> Study:
    """Read a TOML study or a stored `STUDY_FILE`, and resolve `settings_from`. Raises `MindseyeError` if invalid."""
    try:
        if path.name == STUDY_FILE:
            study = msgspec.json.decode(path.read_bytes(), type=Study)
        else:
            study = msgspec.convert(read_settings_file(path), Study)
    except msgspec.DecodeError as error:
        raise MindseyeError(f"{path} is not a valid study: {error}") from None
    run_count = sum(len(row.seeds or study.seeds) for row in study.rows)
    if run_count > _MAX_RUN_COUNT:
        raise MindseyeError(f"{path} has {run_count} runs; expected at most {_MAX_RUN_COUNT}")
    reserved_names = {""}
    for row in study.rows:
        if row.name in reserved_names:
            raise MindseyeError(f"{path}: the row {row.name!r} needs a name that is neither empty nor another row's")
        if "seed" in study.settings | row.settings:
            raise MindseyeError(f"{path}: the row {row.name!r} has a seed among its settings; use `seeds = [...]`")
        reserved_names.add(row.name)
    _resolve_inherited_settings(study, path)
    _check_claims(study, path)
    return study


def _resolve_inherited_settings(study: Study, path: Path) -> None:
    row_settings: dict[str, dict[str, Any]] = {"": {}}
    for row in study.rows:
        if row.settings_from not in row_settings:
            raise MindseyeError(
                f"{path}: the row {row.name!r} has settings_from={row.settings_from!r}; "
                f"expected the name of an earlier row{format_suggestion(row.settings_from, row_settings)}"
            )
        row_settings[row.name] = row.settings = row_settings[row.settings_from] | row.settings


def _check_claims(study: Study, path: Path) -> None:
    names = {row.name for row in study.rows}
    for claim in study.claims:
        claim.measure = claim.measure.lower()
        prefix = f"{path}: the claim {claim.text!r}"
        if claim.measure not in MEASURES:
            raise MindseyeError(f"{prefix} has measure={claim.measure!r}; expected one of {', '.join(MEASURES)}")
        for name in (claim.higher, claim.lower):
            if name not in names:
                raise MindseyeError(f"{prefix} names {name!r}, which is not a row{format_suggestion(name, names)}")
