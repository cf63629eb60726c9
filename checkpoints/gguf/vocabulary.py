"""A tokenizer from the vocabulary in a GGUF file.

transformers builds one too, but it ignores the file's pre-tokenizer: the rule that splits text before any merge.
"""

from string import ascii_uppercase
from typing import Annotated, Any

from gguf import TokenType
from msgspec import Meta, Struct
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tercet.checkpoints.gguf.charsmap import is_sound_charsmap
from tercet.checkpoints.gguf.file import GGUFFile

Token = Annotated[str, Meta(max_length=4096)]  # finding a token's merges takes the square of its length
ADVICE = "Name the original model's tokenizer with tokenizer=NAME."
SPACE = "▁"  # SentencePiece's
# Byte-level BPE, SentencePiece's BPE, that with its merges listed, WordPiece, and SentencePiece's Unigram.
KINDS = ("gpt2", "llama", "gemma4", "bert", "t5")
ENCODERS = ("bert", "nomic-bert")  # architectures, whose texts stand between special tokens
SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "seperator": "sep"}  # so spelt
DEFAULT_IDS = {  # by kind, as in llama.cpp
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
}

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = rf"{_SUFFIX}|{_BEFORE_WORD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
QWEN2 = LLAMA3.replace("{1,3}", "")
SEED = QWEN2.replace(r"\p{N}]+[\r\n]*", r"\p{N}\r\n]+")
TEKKEN = (
    rf"{_BEFORE_WORD}{_UPPER}*{_LOWER}+|{_BEFORE_WORD}{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
QWEN35 = rf"{_SUFFIX}|{_BEFORE_WORD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
O200K = (
    rf"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_SUFFIX}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
KIMI = r"\p{Han}+|" + O200K.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/]", "]")
DEEPSEEK3 = (
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)


class PreTokenizer(Struct, frozen=True):
    splits: tuple[str, ...]  # patterns, each applied to the pieces that the one before it left
    whole_words: bool = False  # whether a piece that is in the vocabulary is taken without merging
    adds_bos: bool = False  # where the file does not say
    composes: bool = False  # whether text is normalised to NFC


PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2 mpt olmo trillion roberta-bpe granite-docling": PreTokenizer((GPT2,)),
        "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((r"\p{N}", GPT2)),
        "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": PreTokenizer((LLAMA3,), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": PreTokenizer((LLAMA3,)),
        "qwen2 deepseek-r1-qwen": PreTokenizer((QWEN2,), composes=True),
        "qwen35": PreTokenizer((QWEN35,), composes=True),
        "glm4 glm5": PreTokenizer((LLAMA3,), whole_words=True),
        "gpt-4o llama4": PreTokenizer((O200K,)),
        "minimax-m2": PreTokenizer((O200K,), composes=True),
        "seed-coder": PreTokenizer((SEED,), composes=True),
        "kimi-k2": PreTokenizer((KIMI,), whole_words=True),
        "deepseek-v3": PreTokenizer((r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+", DEEPSEEK3)),
        "stablelm2 megrez": PreTokenizer((QWEN2,)),
        "tekken pixtral": PreTokenizer((TEKKEN,), whole_words=True, adds_bos=True),
        "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+", r"\p{N}")),
    }.items()
    for name in names.split()
}


def check_vocabulary(file: GGUFFile) -> None:
    kind, name = (file.get(f"tokenizer.ggml.{key}", str, None) for key in ("model", "pre"))
    if kind not in KINDS:
        is_absent = kind in (None, "none", "no_vocab")
        problem = "no vocabulary" if is_absent else f"the unknown kind of vocabulary {kind!r:.80}"
        raise ValueError(f"{file.path} has {problem}. {ADVICE}")
    if kind == "gpt2" and name not in PRE_TOKENIZERS:
        problem = "names no pre-tokenizer" if name is None else f"has the unknown pre-tokenizer {name!r:.80}"
        raise ValueError(f"{file.path} {problem}, so text would be split wrongly. {ADVICE}")


def gguf_tokenizer(file: GGUFFile) -> Any:
    """transformers' kind, with the file's special tokens and chat templates."""
    from transformers import PreTrainedTokenizerFast

    check_vocabulary(file)
    kind = file.get("tokenizer.ggml.model", str)
    tokens = file.get("tokenizer.ggml.tokens", list[Token])
    types = _for_each_token(file, "token_type", int, TokenType.NORMAL)
    while types and types[-1] == TokenType.UNUSED:  # these only pad the vocabulary to the output layer's size
        del tokens[-1], types[-1]
    if kind == "bert":
        tokens = list(map(_word_piece, tokens, types))
    special = _special_tokens(file, tokens, types)
    adds_bos = kind != "t5"
    if kind == "gpt2":
        tokenizer, adds_bos = _byte_level(file, tokens)
    elif kind == "bert":
        tokenizer = _word_pieces(file, tokens, special)
    elif kind == "t5":
        tokenizer = _unigram(file, tokens, special)
    else:
        tokenizer = _sentencepiece(file, tokens, types)
    # Phi-3's markers take the white space that follows them.
    strips = kind == "llama" and file.get("general.architecture", str, None) == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=type_ != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, type_ in zip(tokens, types, strict=True)
            if type_ in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )

    if file.get("general.architecture", str, None) in ENCODERS:
        tokenizer.post_processor = _encoder_frame(file, tokenizer, special)
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=inputs, **special)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        add_bos_token=file.get("tokenizer.ggml.add_bos_token", bool, adds_bos) and "bos_token" in special,
        add_eos_token=file.get("tokenizer.ggml.add_eos_token", bool, False) and "eos_token" in special,
        chat_template=_chat_template(file),
        **special,
    )


def _special_tokens(file: GGUFFile, tokens: list[str], types: list[int]) -> dict[str, str]:
    """By transformers' names for them."""
    defaults = DEFAULT_IDS.get(file.get("tokenizer.ggml.model", str), {})
    defaults = defaults | {"bos": file.get("tokenizer.ggml.cls_token_id", int, defaults.get("bos", -1))}
    if TokenType.UNKNOWN in types:  # XLM-RoBERTa's files have no key for it, and llama.cpp's default is another token
        defaults["unknown"] = types.index(TokenType.UNKNOWN)
    special = {}
    for key, name in SPECIAL_KEYS.items():
        if (id_ := file.get(f"tokenizer.ggml.{key}_token_id", int, defaults.get(key, -1))) in range(len(tokens)):
            special[f"{name}_token"] = tokens[id_]
    return special


def _needed(file: GGUFFile, special: dict[str, str], name: str) -> str:
    if name not in special:
        raise ValueError(f"{file.path} names no {name}. {ADVICE}")
    return special[name]


def _encoder_frame(file: GGUFFile, tokenizer: Tokenizer, special: dict[str, str]) -> Any:
    """BERT's second text has a type of its own, and RoBERTa's follows a second separator."""
    is_bert = file.get("tokenizer.ggml.model", str) == "bert"
    first, last = (_needed(file, special, name) for name in ("bos_token", "sep_token" if is_bert else "eos_token"))
    ids = tokenizer.get_vocab()
    ends = (last, ids[last]), (first, ids[first])
    return processors.BertProcessing(*ends) if is_bert else processors.RobertaProcessing(*ends, add_prefix_space=False)


def _for_each_token(file: GGUFFile, key: str, kind: Any, default: Any) -> list[Any]:
    count = len(file.metadata["tokenizer.ggml.tokens"])
    values: list[Any] = file.get(f"tokenizer.ggml.{key}", list[kind], [default] * count)
    if len(values) != count:
        raise ValueError(f"{file.path} has {count:,} tokens but {len(values):,} values in tokenizer.ggml.{key}.")
    return values


def _ids(tokens: list[str]) -> dict[str, int]:
    return {token: id_ for id_, token in enumerate(tokens)}


def _listed_merges(file: GGUFFile) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in file.get("tokenizer.ggml.merges", list[str])]


def _byte_level(file: GGUFFile, tokens: list[str]) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether its kind begins a text with BOS."""
    pre = PRE_TOKENIZERS[file.get("tokenizer.ggml.pre", str)]
    tokenizer = Tokenizer(models.BPE(_ids(tokens), _listed_merges(file), ignore_merges=pre.whole_words))
    if pre.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, pre.adds_bos


def _merges_by_score(file: GGUFFile, tokens: list[str], types: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece of the highest score, which is BPE in that order."""
    scores = _for_each_token(file, "scores", float, 0.0)
    pieces = {token: scores[id_] for id_, token in enumerate(tokens) if types[id_] == TokenType.NORMAL}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -pieces[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]


def _sentencepiece(file: GGUFFile, tokens: list[str], types: list[int]) -> Tokenizer:
    is_listed = file.get("tokenizer.ggml.model", str) == "gemma4"
    merges = _listed_merges(file) if is_listed else _merges_by_score(file, tokens, types)
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    tokenizer = Tokenizer(models.BPE(_ids(tokens), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    marking: list[Any] = [normalizers.Replace(" ", SPACE)]
    unmarking = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.get("tokenizer.ggml.add_space_prefix", bool, True):
        marking.insert(0, normalizers.Prepend(SPACE))
        unmarking.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(marking), decoders.Sequence(unmarking)
    return tokenizer


def _word_piece(token: str, type_: int) -> str:
    """The file marks the pieces that begin a word, and WordPiece marks the others."""
    if type_ in (TokenType.CONTROL, TokenType.UNKNOWN) or (token.startswith("[") and token.endswith("]")):
        return token
    return token[1:] if token.startswith(SPACE) else f"##{token}"


def _word_pieces(file: GGUFFile, tokens: list[str], special: dict[str, str]) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(_ids(tokens), unk_token=_needed(file, special, "unk_token")))
    has_capitals = not set(ascii_uppercase).isdisjoint(tokens)
    lowers = file.get("tokenizer.ggml.normalizer.lowercase", bool, not has_capitals)  # older files do not say
    strips = file.get("tokenizer.ggml.normalizer.strip_accents", bool, lowers)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowers, strip_accents=strips)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


def _unigram(file: GGUFFile, tokens: list[str], special: dict[str, str]) -> Tokenizer:
    scores = _for_each_token(file, "scores", float, 0.0)
    unknown = tokens.index(_needed(file, special, "unk_token"))
    tokenizer = Tokenizer(models.Unigram(list(zip(tokens, scores, strict=False)), unknown, byte_fallback=False))
    if values := file.get("tokenizer.ggml.precompiled_charsmap", list[int], None):
        table = bytes(value % 256 for value in values)  # they may be signed
        if not is_sound_charsmap(table):
            raise ValueError(f"The key tokenizer.ggml.precompiled_charsmap of {file.path} is damaged. {ADVICE}")
        tokenizer.normalizer = normalizers.Precompiled(table)
    scheme = "always" if file.get("tokenizer.ggml.add_space_prefix", bool, False) else "never"
    splits: list[Any] = [pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    if scheme == "always":  # as transformers' XLM-RoBERTa does, whatever remove_extra_whitespaces says
        splits.insert(0, pre_tokenizers.WhitespaceSplit())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer


def _chat_template(file: GGUFFile) -> str | dict[str, str] | None:
    default: str | None = file.get("tokenizer.chat_template", str, None)
    names = file.get("tokenizer.chat_templates", list[str], [])
    named = {name: file.get(f"tokenizer.chat_template.{name}", str) for name in names}
    return named | ({"default": default} if default else {}) if named else default
