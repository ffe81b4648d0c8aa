"""A table of conversions to make, and making them with the engine that serves."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError, field_validator

from meanvc_core.audio.reading import read_path
from meanvc_core.errors import BadReferenceError, BadRequestError, invalid
from meanvc_core.offline import OfflineConverter
from meanvc_core.references import reference_for
from meanvc_core.runtime.bundle import Profile
from meanvc_core.runtime.prepare import Model
from meanvc_core.units import Samples


class Pair(BaseModel):
    source: Path
    reference: Path  # what is enrolled
    check: Path  # another recording of that speaker, to compare with
    language: str
    text: str

    @field_validator("language")
    @classmethod
    def _without_region(cls, code: str) -> str:
        if not (found := re.fullmatch(r"([a-z]{2,3})([-_]\w+)*", code.lower())):
            raise ValueError("Give a code such as en or zh-CN")
        return found[1]


def read_pairs(table: Path) -> list[Pair]:
    """Paths in it are relative to its own folder."""
    try:
        text = table.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadRequestError(f"{table} is not text in UTF-8. Save it so.") from error
    rows = csv.reader(io.StringIO(text), delimiter="\t")
    filled = ([cell.strip() for cell in row] for row in rows if "".join(row).strip())
    header = [name.lower() for name in next(filled, [])]
    try:
        pairs = [_pair(header, cells, table.parent) for cells in filled]
    except (BadRequestError, csv.Error) as error:
        raise BadRequestError(f"{table}, line {rows.line_num}: {error}") from error
    if not pairs:
        raise BadRequestError(f"{table} lists no pairs.")
    return pairs


def _pair(header: list[str], cells: list[str], folder: Path) -> Pair:
    if any(cells[len(header) :]) or any("\t" in cell for cell in cells):
        raise BadRequestError("a cell holds a tab, or a quotation mark before it is never closed.")
    try:
        pair = Pair.model_validate({name: x for name, x in zip(header, cells, strict=False) if x})
    except ValidationError as error:
        columns = ", ".join(Pair.model_fields)
        message = f"{invalid(error.errors())} Its columns, with tabs between, are {columns}."
        raise BadRequestError(message) from error
    paths = {name: folder / value for name, value in pair if isinstance(value, Path)}
    if missing := [path for path in paths.values() if not path.is_file()]:
        raise BadRequestError(f"there is no file {missing[0]}.")
    return pair.model_copy(update=paths)


def convert_pairs(pairs: list[Pair], model: Model, profile: Profile) -> Iterator[Samples]:
    with OfflineConverter(model, profile) as converter:
        timbres = {}
        for path in dict.fromkeys(pair.reference for pair in pairs):
            try:
                timbres[path] = converter.enrol(reference_for(str(path.resolve()), model.bundle))
            except BadReferenceError as error:
                raise BadReferenceError(f"{path}: {error}") from error
        for pair in pairs:
            blocks = converter.convert([read_path(pair.source)], timbres[pair.reference], seed=0)
            yield np.concatenate(list(blocks))
