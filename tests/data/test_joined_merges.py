"""A tokenizer's merges mean the same once each is one text."""

import json

import pytest
import tokenizers

from holdall.data.text.tokenizer_files import with_joined_merges


@pytest.mark.parametrize("spelling", [{}, {"indent": 2, "ensure_ascii": False}])
@pytest.mark.parametrize(
    ("odd", "can_join"),
    [('"', True), ("\\", True), ("],\n▁", True), ("merges", True), (" ", False), ("#version", False)],
)
def test_the_library_reads_the_same_tokenizer(odd, can_join, spelling):
    merges = [("a", "b"), (odd, "a"), ("b", odd)]
    words = ["a", "b", odd, *map("".join, merges)]
    original = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, merges)).to_str()
    joined = with_joined_merges(json.dumps(json.loads(original), **spelling).encode())
    assert isinstance(json.loads(joined)["model"]["merges"][0], str) == can_join
    assert tokenizers.Tokenizer.from_buffer(joined).to_str() == original
