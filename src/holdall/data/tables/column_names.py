"""What the name of a column says about it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

# The first of each wins over the rest. Between any others the user has to choose.
TEXT_WORDS = ("text", "sentence", "review", "content", "body", "comment", "message", "tweet", "document", "sms")
LABEL_WORDS = ("label", "labels", "class", "category", "sentiment", "target", "intent", "topic", "rating", "score")
PAIRS = (("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("text1", "text2"))
# A column of such a name is often one half of an example.
HALF_WORDS = (
    *("query", "question", "claim", "context", "passage", "evidence", "premise", "hypothesis", "pair", "text2"),
    *("prompt", "instruction", "input", "completion", "response", "answer", "output"),
)
TITLE_WORDS = ("title", "subject", "headline", "summary")
_INDEX_WORDS = ("id", "idx", "index")
_NOUNS = {*TEXT_WORDS, *LABEL_WORDS, *(name for pair in PAIRS for name in pair), *HALF_WORDS, *TITLE_WORDS}
_NOUNS |= {*_INDEX_WORDS, "description", "feedback", "utterance", "abstract"}
_NOUNS |= {"messages", "conversations", "chosen", "rejected", "anchor", "tokens", "tags"}
_NAME_WORDS = _NOUNS | {"customer", "product", "user", "email", "full"}
MOST_NAME_WORDS = 3


def key_of(name: str) -> str:
    return name.strip().casefold()


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def ends_in(name: str, words: Collection[str]) -> bool:
    """Whether the last of a few words is one of these, as in "Review", "review_text" and "reviewText"."""
    found = words_of(name)
    return 0 < len(found) <= MOST_NAME_WORDS and found[-1] in words


def is_index(name: str) -> bool:
    return set(words_of(name)[-1:]) <= set(_INDEX_WORDS)


def named(columns: Sequence[str], wanted: str) -> list[str]:
    """The columns of this name. The exact spelling wins, where two differ only in case."""
    return [name for name in columns if name == wanted] or [name for name in columns if key_of(name) == key_of(wanted)]


def is_usual_name(cell: str) -> bool:
    """Whether a cell is surely a column's name, as "Review Text" and "clean_text" are, and "no comment" is not."""
    if len(cell) > 100 or not ends_in(cell, _NOUNS) or re.search(r"[,;\t|!?]|\.$", cell):
        return False
    return " " not in cell or _NAME_WORDS.issuperset(words_of(cell))
