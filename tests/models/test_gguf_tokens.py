"""Tokens from a GGUF file's own tokenizer, against llama.cpp's on the same file."""

import json
import random
from types import SimpleNamespace

import gguf
import pytest
import transformers

from holdall.data.text.tokenizer import Tokenizer
from holdall.formats.gguf.container import open_container
from holdall.formats.gguf.tokenizer import SPLITTERS, Vocabulary
from holdall.formats.metadata import Metadata
from holdall.ir.weights import open_model_file

llama_cpp = pytest.importorskip("llama_cpp")
pytestmark = pytest.mark.models

PIECES = [
    *("The", "quick", "fox's", "WE'LL", "don't", "camelCase", "HTTPServer", "naïve", "e\u0301", "Straße", "İstanbul"),
    *("Привет", "мирУ", "Ελληνικά", "中文分词", "こんにちは", "한국어", "مرحبا", "שָׁלוֹם", "नमस्ते", "สวัสดี", "١٢٣", "½"),
    *(
        "😀",
        "👩‍👩‍👧",
        "🇫🇷",
        "✅",
        "1",
        "42",
        "1234567",
        "3.14",
        "def f(x):",
        "a[i]+=1;",
        "</div>",
        "://",
        "_",
        "...",
        "#!/",
    ),
    *(" ", " ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "<|im_end|>", "<|endoftext|>"),
]


def random_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(count)]


def differing(path, count=500):
    ours = Tokenizer(SimpleNamespace(metadata=Metadata(Vocabulary(open_container(open_model_file(str(path)))).files())))
    theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return [text for text in random_texts(count) if ours.encode(text) != theirs.tokenize(text.encode(), special=True)]


@pytest.mark.parametrize("pre", {splitter: name for name, splitter in SPLITTERS.items()}.values())
def test_each_way_to_split_words(tmp_path, pre):
    original = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = original.convert_ids_to_tokens(range(len(original)))
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if number in original.added_tokens_decoder else 1 for number in range(len(tokens))])
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(original.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(original.bos_token_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert differing(path) == []
