"""From text to BERT's inputs, with the `tokenizers` library."""

import functools
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from zoo.pretrained import hub
from zoo.pretrained.bert_weights import INPUTS

Text = str | Sequence[str]  # a sentence, or a pair of them

FILE = "tokenizer.json"
_SPECIAL = ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]")
# The classes of transformers that are BERT's rules under any name, and those that are just their tokenizer.json.
_BERTS = r"(Bert|DistilBert|MobileBert|SqueezeBert|ConvBert|Electra)Tokenizer(Fast)?"
_AS_IN_THE_FILE = r"PreTrainedTokenizerFast|TokenizersBackend|XLMRobertaTokenizer(Fast)?"
_USUAL = {"truncation_side": "right", "padding_side": "right", "split_special_tokens": False, "auto_map": None}
_USUAL_WITHOUT_FILE: dict[str, Any] = {
    "do_basic_tokenize": True,
    "never_split": None,
    "additional_special_tokens": None,
}
_USUAL_WITHOUT_FILE |= {f"{word[1:-1].lower()}_token": word for word in _SPECIAL}
# From version 1.0, a tokenizer is compiled before it encodes, and several of its settings are spelt differently.
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")


class Tokenizer:
    """Call it on a list of sentences or of pairs. `zoo.tokenizer` makes one."""

    def __init__(self, backend: tokenizers.Tokenizer, max_length: int) -> None:
        _cut_at(backend, max_length)
        self._json, self._compiled, self.max_length = backend.to_str(), _compiled(backend), max_length

    @property
    def vocabulary_size(self) -> int:
        return max(self._compiled.get_vocab().values()) + 1

    def __call__(self, texts: Iterable[Text], length: int | None = None) -> dict[str, np.ndarray]:
        """BERT's inputs, cut or padded to `length`. Without it, they are padded to the longest."""
        return self.padded(self.encode(texts, length), length)

    def encode(self, texts: Iterable[Text], length: int | None = None) -> list[tokenizers.Encoding]:
        """The tokens of each, up to `length` or `max_length` of them. A pair loses the end of its longer part."""
        if isinstance(texts, str):
            raise TypeError("Give a list of sentences, or of pairs of them. For one sentence, write [text].")
        if length is not None and not 3 <= length <= self.max_length:
            raise ValueError(f"length must be from 3 to this model's {self.max_length}, not {length}.")
        inputs = [str(text) if isinstance(text, str) else tuple(text) for text in texts]
        if length in (None, self.max_length):
            return self._compiled.encode_batch(inputs)
        if _COMPILES:
            return self._compiled.encode_batch(inputs, truncation=tokenizers.Truncation(length))
        return _copy_cut_at(self._json, length).encode_batch(inputs)

    def padded(self, encodings: Sequence[tokenizers.Encoding], length: int | None = None) -> dict[str, np.ndarray]:
        arrays = np.zeros((3, len(encodings), length or max(map(len, encodings), default=0)), np.int32)
        arrays[0] = self._compiled.token_to_id("[PAD]") or self._compiled.token_to_id("<pad>") or 0
        for row, encoding in enumerate(encodings):
            arrays[:, row, : len(encoding)] = encoding.ids, encoding.type_ids, encoding.attention_mask
        return dict(zip(INPUTS, arrays, strict=True))

    def to_json(self) -> str:
        """The content of a tokenizer.json, from whose folder `zoo.tokenizer` makes this one again."""
        return self._json


def tokenizer(weights: str | os.PathLike[str], max_length: int | None = None) -> Tokenizer:
    """The tokenizer of a Hugging Face name or a folder, from its tokenizer.json or else its vocab.txt.

    It cuts text at `max_length` tokens, which by default is what the model has positions for. A tokenizer that
    `transformers` would run by other rules, such as a Japanese one with MeCab, is refused.
    """
    path = hub.file(weights, FILE if hub.has(weights, FILE) else "vocab.txt")
    model, settings = (_optional(weights, name) for name in ("config.json", "tokenizer_config.json"))
    kind = str(settings.get("tokenizer_class") or model.get("tokenizer_class") or "BertTokenizer")
    if difference := _difference(weights, kind, settings, has_file=path.name == FILE):
        raise ValueError(
            f"The tokenizer of {str(weights)!r} is not the one that zoo has: {difference}. "
            "Choose other weights, or make the model's inputs with transformers."
        )
    try:
        backend = tokenizers.Tokenizer.from_file(str(path)) if path.name == FILE else _from_vocabulary(path)
        _compiled(backend)
    except Exception as error:  # before version 1.0, its errors have no class of their own
        if not isinstance(error, ValueError) and type(error) is not Exception:
            raise
        if "Unknown tokenizer version" in str(error):
            newer = f"it was written by a newer tokenizers than this one, {tokenizers.__version__}. Upgrade tokenizers."
            raise ValueError(f"{path} cannot be used: {newer}") from error
        raise ValueError(f"{path} cannot be used: {error}") from error
    if re.fullmatch(_BERTS, kind) and isinstance(own := backend.normalizer, tokenizers.normalizers.BertNormalizer):
        backend.normalizer = tokenizers.normalizers.BertNormalizer(
            clean_text=own.clean_text,
            handle_chinese_chars=settings.get("tokenize_chinese_chars", own.handle_chinese_chars),
            strip_accents=settings.get("strip_accents", own.strip_accents),
            lowercase=bool(settings.get("do_lower_case", own.lowercase)),
        )
    positions = model.get("max_position_embeddings")
    if positions is None:
        positions = (json.loads(backend.to_str())["truncation"] or {}).get("max_length", 512)
    if max_length is not None and not 3 <= max_length <= positions:
        raise ValueError(f"{str(weights)!r} takes from 3 to {positions} tokens, not {max_length}.")
    return Tokenizer(backend, max_length or positions)


def _optional(weights: str | os.PathLike[str], name: str) -> dict[str, Any]:
    return hub.config(weights, name) if hub.has(weights, name) else {}


def _difference(weights: str | os.PathLike[str], kind: str, settings: dict[str, Any], has_file: bool) -> str | None:
    """What transformers would do that neither tokenizer.json nor BERT's rules for a vocab.txt say."""
    if not (re.fullmatch(_BERTS, kind) or (has_file and re.fullmatch(_AS_IN_THE_FILE, kind))):
        return f"it is a {kind}"
    usual = _USUAL
    if not has_file:
        usual, settings = usual | _USUAL_WITHOUT_FILE, _optional(weights, "special_tokens_map.json") | settings
        added = [*_optional(weights, "added_tokens.json"), *(settings.get("added_tokens_decoder") or {}).values()]
        if new := [word for word in map(_content, added) if word not in _SPECIAL]:
            return f"it adds the token {new[0]!r}, and has no {FILE}"
    odd = (name for name in usual if settings.get(name) not in (None, []) and _content(settings[name]) != usual[name])
    return next((f"its {name} is {settings[name]!r}" for name in odd), None)


def _content(token: Any) -> Any:
    """A token is stored as its text, or as an object that has it."""
    return token.get("content", token) if isinstance(token, dict) else token


def _compiled(backend: tokenizers.Tokenizer) -> Any:
    return backend.compile() if _COMPILES else backend


def _cut_at(backend: Any, length: int) -> None:
    """Have it cut text at `length` tokens, and pad nothing."""
    if _COMPILES:
        backend.padding, backend.truncation = None, tokenizers.Truncation(max_length=length)
    else:
        backend.no_padding()
        backend.enable_truncation(length)


@functools.lru_cache(maxsize=8)
def _copy_cut_at(content: str, length: int) -> Any:
    """Before version 1.0 the length is a setting, and changing it for one call would disturb other threads."""
    backend = tokenizers.Tokenizer.from_str(content)
    _cut_at(backend, length)
    return backend


def _from_vocabulary(path: Path) -> tokenizers.Tokenizer:
    words = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")  # splitlines would split some tokens
    numbers = {word: number for number, word in enumerate(words)}
    if missing := [word for word in _SPECIAL[:3] if word not in numbers]:
        raise ValueError(f"it lacks {missing[0]}, so it is not a BERT vocabulary.")
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(numbers))
    # Where no file says whether the model is cased, its words show it.
    is_cased = any(word.isascii() and word.isalpha() and not word.islower() for word in words)
    backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=not is_cased)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = _template(numbers["[CLS]"], numbers["[SEP]"])
    backend.add_special_tokens([word for word in _SPECIAL if word in numbers])
    return backend


def _template(start: int, end: int) -> tokenizers.processors.TemplateProcessing:
    """[CLS] A [SEP], and for a pair then B [SEP] as the second segment."""
    template: Any = tokenizers.processors.TemplateProcessing
    if not _COMPILES:
        return template("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", start), ("[SEP]", end)])
    single = [{"ids": [start]}, {"seq": "A"}, {"ids": [end]}]
    return template(single, [*single, {"seq": "B", "type_id": 1}, {"ids": [end], "type_id": 1}])
