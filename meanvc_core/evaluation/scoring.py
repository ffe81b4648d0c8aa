"""From converted speech to scores, for each pair and each language."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, TypeAlias

from meanvc_core.audio.reading import read_path
from meanvc_core.evaluation.pairs import Pair
from meanvc_core.units import Samples

if TYPE_CHECKING:
    from meanvc_core.evaluation.judges import Recogniser

Scores: TypeAlias = dict[str, float]


class Verdicts:
    """Each method adds one kind of judge's findings."""

    def __init__(self, pairs: Sequence[Pair], waves: Sequence[Samples]) -> None:
        self.pairs, self._waves = pairs, waves
        self.scores: list[Scores] = [{} for _ in pairs]
        self.heard = [""] * len(pairs)
        self._errors: dict[str, Scores] = {}
        self._languages: dict[str, list[int]] = {}
        for index, pair in enumerate(pairs):
            self._languages.setdefault(pair.language, []).append(index)

    def judge_voices(self) -> None:
        """`identified` is 1 where the target is nearer than that language's other targets."""
        from meanvc_core.evaluation.judges import voice_print

        paths = {path for pair in self.pairs for path in (pair.source, pair.check)}
        prints = {path: voice_print(read_path(path)) for path in paths}
        for pair, wave, scores in zip(self.pairs, self._waves, self.scores, strict=True):
            made = voice_print(wave)
            scores["similarity"] = float(made @ prints[pair.check])
            scores["source_similarity"] = float(made @ prints[pair.source])
            others = (self.pairs[index] for index in self._languages[pair.language])
            if rivals := [x.check for x in others if x.reference != pair.reference]:
                nearest = max(float(made @ prints[rival]) for rival in rivals)
                scores["identified"] = float(scores["similarity"] >= nearest)

    def judge_words(self, recogniser: "Recogniser") -> None:
        for language, rows in self._languages.items():
            said = [self.pairs[row].text for row in rows]
            if not recogniser.knows(language, said):
                print(f"The recogniser does not know {language!r}, so that has no error rate.")
                continue
            heard = recogniser.transcribe([self._waves[row] for row in rows], language)
            self._errors[language] = {"error_rate": recogniser.error_percent(said, heard, language)}
            for row, text in zip(rows, heard, strict=True):
                self.heard[row] = text.strip()

    def judge_sound(self) -> None:
        from meanvc_core.evaluation.judges import naturalness

        for scores, found in zip(self.scores, naturalness(self._waves), strict=True):
            scores |= found

    def by_language(self) -> dict[str, Scores]:
        summary = {}
        for language, rows in self._languages.items():
            scores = [self.scores[row] for row in rows]
            means = {name: fmean(each[name] for each in scores) for name in scores[0]}
            found = means | self._errors.get(language, {})
            summary[language] = {name: round(value, 3) for name, value in found.items()}
        return summary
