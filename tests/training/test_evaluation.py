import json
import shutil
import subprocess
from importlib.util import find_spec

import pytest

from meanvc_core.audio.reading import read_path
from meanvc_core.errors import BadRequestError
from meanvc_core.evaluation.pairs import read_pairs
from meanvc_core.presets import SAMPLE, presets
from tests.harness import MEANVC
from tests.support import median_pitch

HEADER = "source\treference\tcheck\tlanguage\ttext\n"
ROWS = "sample.wav\tlark.flac\tlark.flac\ten\t<b>words\nsample.wav\tflint.flac\tflint.flac\ten\tx\n"


@pytest.fixture
def table(tmp_path):
    for path in (SAMPLE, presets()["lark"].path, presets()["flint"].path):
        shutil.copy(path, tmp_path)
    (path := tmp_path / "pairs.tsv").write_text(HEADER + ROWS)
    return path


def evaluate(table, judges):
    command = [*MEANVC, "eval", table, "-o", table.parent / "out", "--judges", judges]
    return subprocess.run(command, capture_output=True, text=True)


def test_each_pair_is_converted_and_put_on_a_page(table):
    assert evaluate(table, "none").returncode == 0
    output = table.parent / "out"
    pitches = [median_pitch(read_path(output / name)) for name in ("000.wav", "001.wav")]
    assert pitches == pytest.approx([245, 138], rel=0.1)
    page = (output / "index.html").read_text()
    assert (page.count("<audio"), "<b>" in page, "&lt;b&gt;words" in page) == (6, False, True)
    assert "not empty" in evaluate(table, "none").stderr


@pytest.mark.skipif(not find_spec("resemblyzer"), reason="the judges are not installed")
def test_conversions_are_judged_nearer_their_targets_than_their_source(table):
    scores = json.loads(evaluate(table, "voice").stdout)["en"]
    assert scores["similarity"] > scores["source_similarity"] + 0.1
    assert scores["identified"] == 1


def test_a_table_as_a_spreadsheet_saves_it_reads_the_same(table):
    expected = read_pairs(table)
    saved = f"\ufeff{HEADER.title()}{ROWS}\t\t\t\t\n".replace("\tx", '\t"x" ').replace("\n", "\r\n")
    table.write_bytes(saved.replace("\ten\t", "\tEN-us\t").encode())
    assert read_pairs(table) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + ROWS.replace("flint.flac", "gone.flac"), r"line 3: there is no file .*gone"),
        ((HEADER + ROWS).replace("\t", ","), "with tabs between"),
        (HEADER, "no pairs"),
        (HEADER + ROWS.replace("<b>", '"'), "never closed"),
        (HEADER + ROWS.replace("<b>", "two\t"), "line 2: a cell holds a tab"),
        (HEADER + ROWS.replace("lark.flac\ten", "\ten"), "line 2: check: Field required"),
    ],
)
def test_a_mistake_in_the_table_is_named(table, text, cause):
    table.write_text(text)
    with pytest.raises(BadRequestError, match=cause):
        read_pairs(table)
