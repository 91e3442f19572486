"""A tagger's results for one text: its windows joined again, and the entities that their tags mark."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from holdall.data.examples import Origin
from holdall.description.entities import entities_in

ENTITIES = "entities"


class TaggedText:
    """Gathers the `tokens`, `labels` and `scores` of a text's windows."""

    def __init__(self) -> None:
        self._fields: dict[str, list[Any]] = {"tokens": [], "labels": [], "scores": []}
        self._words: list[tuple[int, int, int]] = []

    def add(self, origin: Origin, fields: Mapping[str, list[Any]]) -> None:
        self._words += origin.words or ()
        for key, each in fields.items():
            self._fields[key] += each

    def fields(self, text: str, marks_entities: bool) -> dict[str, Any]:
        """The whole text's row. A word has the tag of its first token, and an entity the mean score of its words."""
        if not marks_entities:
            return self._fields
        labels, scores, entities = self._fields["labels"], self._fields["scores"], []
        for label, first, stop in entities_in(labels[place] for place, _, _ in self._words):
            words = self._words[first:stop]
            start, end = words[0][1], words[-1][2]
            score = round(sum(scores[place] for place, _, _ in words) / len(words), 6)
            entities.append({"label": label, "start": start, "end": end, "text": text[start:end], "score": score})
        return {ENTITIES: entities, **self._fields}
