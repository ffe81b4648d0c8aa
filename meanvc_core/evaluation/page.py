"""A page on which to listen to each conversion beside its source and its reference."""

from html import escape
from pathlib import Path

from meanvc_core.audio.reading import read_path
from meanvc_core.audio.writing import write_audio
from meanvc_core.evaluation.scoring import Scores, Verdicts

HEAD = """<!doctype html>
<meta charset="utf-8">
<style>
  body { font: 15px system-ui; margin: 2em; color-scheme: light dark }
  td, th { padding: .4em .7em; text-align: left; border-bottom: 1px solid #8884 }
  table { border-collapse: collapse; margin-bottom: 2em }
  audio { width: 14em } small { opacity: .7 }
</style>
"""


def converted_name(index: int) -> str:
    return f"{index:03d}.wav"


def write_page(folder: Path, title: str, verdicts: Verdicts) -> Path:
    """With copies of the recordings, so that the folder can be sent to someone."""
    (folder / "inputs").mkdir(exist_ok=True)
    paths = dict.fromkeys(path for pair in verdicts.pairs for path in (pair.source, pair.reference))
    copies = {path: f"inputs/{index}.flac" for index, path in enumerate(paths)}
    for path, name in copies.items():
        with (folder / name).open("wb") as file:
            write_audio(file, read_path(path), "flac")
    rows = []
    for index, pair in enumerate(verdicts.pairs):
        clips = copies[pair.source], copies[pair.reference], converted_name(index)
        players = [f'<audio controls preload="none" src="{clip}"></audio>' for clip in clips]
        words = f"{escape(pair.text)}<br><small>{escape(verdicts.heard[index])}</small>"
        rows.append(([*players, words], verdicts.scores[index]))
    summary = [([language], scores) for language, scores in verdicts.by_language().items()]
    (page := folder / "index.html").write_text(
        f"{HEAD}<title>{escape(title)}</title><h1>{escape(title)}</h1>\n"
        + _table(["Language"], summary)
        + _table(["Source", "Reference", "Converted", "Said, and heard"], rows),
        "utf-8",
    )
    return page


def _table(headings: list[str], rows: list[tuple[list[str], Scores]]) -> str:
    names = dict.fromkeys(name for _, scores in rows for name in scores)
    head = "".join(f"<th>{name.replace('_', ' ')}" for name in [*headings, *names])
    lines = (
        "<tr><td>" + "<td>".join([*cells, *(f"{row[x]:.3g}" if x in row else "" for x in names)])
        for cells, row in rows
    )
    return "\n".join([f"<table><tr>{head}", *lines, "</table>\n"])
