"""A table of conversions to make, and making them with the engine that serves."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from meanvc_core.audio.reading import read_path
from meanvc_core.errors import BadRequestError, invalid
from meanvc_core.offline import OfflineConverter
from meanvc_core.references import reference_for
from meanvc_core.runtime.bundle import Profile
from meanvc_core.runtime.prepare import Model
from meanvc_core.units import Samples


class Pair(BaseModel):
    source: Path
    reference: Path  # what is enrolled
    check: Path  # another recording of that speaker, to compare with
    language: str = Field(pattern=r"^[a-z]{2,3}$")
    text: str = Field(min_length=1)


def read_pairs(table: Path) -> list[Pair]:
    """Paths in it are relative to its own folder."""
    try:
        lines = table.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise BadRequestError(f"{table} is not text in UTF-8. Save it so.") from error
    rows, pairs = csv.DictReader(lines, delimiter="\t"), []
    for row in rows:
        fields = {name.strip().lower(): (cell or "").strip() for name, cell in row.items() if name}
        if not any(fields.values()):
            continue
        try:
            pair = Pair.model_validate(fields)
        except ValidationError as error:
            raise BadRequestError(
                f"{table}, line {rows.line_num}: {invalid(error.errors())} Its columns, with tabs "
                f"between, are {', '.join(Pair.model_fields)}."
            ) from error
        paths = {name: table.parent / value for name, value in pair if isinstance(value, Path)}
        if missing := [path for path in paths.values() if not path.is_file()]:
            raise BadRequestError(f"{table}, line {rows.line_num}: there is no file {missing[0]}.")
        pairs.append(pair.model_copy(update=paths))
    if not pairs:
        raise BadRequestError(f"{table} lists no pairs.")
    return pairs


def convert_pairs(pairs: list[Pair], model: Model, profile: Profile) -> Iterator[Samples]:
    with OfflineConverter(model, profile) as converter:
        references = {pair.reference for pair in pairs}
        timbres = {
            path: converter.enrol(reference_for(str(path.resolve()), model.bundle))
            for path in references
        }
        for pair in pairs:
            blocks = converter.convert([read_path(pair.source)], timbres[pair.reference], seed=0)
            yield np.concatenate(list(blocks))
