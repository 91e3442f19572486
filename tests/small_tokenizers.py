"""Small tokenizers of the two kinds that GGUF holds, with the steps that real models' have."""

import small_data
import tokenizers
import transformers
from tokenizers import Regex, normalizers, pre_tokenizers

TOKENS = 420  # Neither tokenizer has so many, so some rows of an embedding are padding.
_ENDS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BEFORE, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = _ENDS + "|" + _BEFORE + r"\p{L}+|\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_CASED = f"{_BEFORE}{_UPPER}*{_LOWER}+END|{_BEFORE}{_UPPER}+{_LOWER}*END|" + r"\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


def by_pattern(pattern, digits="", end=""):
    pattern = pattern.replace("DIGITS", digits).replace("END", end)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), _BYTES])


# By llama.cpp's name: the pre-tokenizer, and `ignore_merges`.
SPLITTERS = {
    "gpt-2": (_GPT2, False),
    "smollm": (pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _GPT2]), False),
    "llama-bpe": (by_pattern(_WORDS, "{1,3}"), True),
    "smaug-bpe": (by_pattern(_WORDS, "{1,3}"), False),
    "qwen2": (by_pattern(_WORDS), False),
    "tekken": (by_pattern(_CASED + _SPACES), True),
    "gpt-4o": (by_pattern(_CASED + _SPACES, "{1,3}", f"{_ENDS}?"), False),
}
TEXTS = [small_data.PROSE[:300], "It's 12345  o'clock,\n\n\tnaïve 中文 😀 camelCase", " a", "the<|end|> cat<think>s "]


def _finished(backend, adds_bos, **settings):
    backend.add_special_tokens(["<s>", "</s>", "<|end|>"])
    backend.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    if adds_bos:
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": small_data.TEMPLATE} | settings
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def of_bytes(name="smollm", adds_bos=False, **settings):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=SPLITTERS[name][1]))
    backend.pre_tokenizer, backend.decoder = SPLITTERS[name][0], tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([small_data.PROSE, *TEXTS[:2]], trainer)
    return _finished(backend, adds_bos, **settings)


def of_pieces(has_prefix=True, is_complete=True):
    """As Transformers converts one of SentencePiece, it has a merge for each way to join two pieces into a third."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator([small_data.PROSE], tokenizers.trainers.BpeTrainer(vocab_size=150, show_progress=False))
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    merges = [(x[:cut], x[cut:]) for x in pieces for cut in range(1, len(x)) if {x[:cut], x[cut:]} <= {*pieces}]
    merges = merges if is_complete else merges[:-1]
    pieces += ["\x01S", "\u5301"]  # Python gives these two one hash.
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    model = tokenizers.models.BPE({x: n for n, x in enumerate(texts)}, merges, unk_token="<unk>", byte_fallback=True)
    backend, spaces = tokenizers.Tokenizer(model), normalizers.Replace(" ", "▁")
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces]) if has_prefix else spaces
    return _finished(backend, adds_bos=True, unk_token="<unk>")
