"""Texts and pairs of texts to the requests of a model that embeds or classifies."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from tercet.checkpoints.tokenizer import first_line
from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import EngineInfo, Int64, Pooling, PoolingInfo, Request, Side
from tercet.core.protocol.params import SamplingParams
from tercet.core.protocol.validation import prompt_too_long, resolve
from tercet.core.wording import describe
from tercet.frontend.inputs.chat.shield import Shield
from tercet.frontend.inputs.markers import unbroken
from tercet.frontend.inputs.prompts import PreparedRequest, Prompt, Text, read_prompt
from tercet.frontend.inputs.tokenizer import Encoded, TextEncoder, refuse_surrogates, unread_text

Pair = tuple[str, str]
NO_SAMPLING = SamplingParams()
TRUNCATE_ADVICE = "With truncate set to true, every input is cut to fit."
# Every model has these two prompts. Each is the first of its names that the folder gives, or else empty.
ROLES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class PoolingParams(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, repr_omit_defaults=True):
    """The settings of `embed`, `classify` and `score`."""

    dimensions: Annotated[
        Side | None, doc("Keep only so many of an embedding's first values, before it is normalised.")
    ] = None
    use_activation: Annotated[
        bool | None,
        doc("Whether to normalise an embedding, or make probabilities of logits. By default the model decides."),
    ] = None
    prompt_name: Annotated[
        Annotated[str, Meta(max_length=256)] | None,
        doc("Which of the model's instructions goes before each text. Every model takes query and document."),
    ] = None
    truncate: Annotated[bool, doc("Cut a text that is over the model's limit. Without this, it is refused.")] = False
    truncate_prompt_tokens: Annotated[
        Annotated[int, Meta(ge=-1)] | None,
        doc("Cut each input to this many tokens. -1 cuts it to what the model takes."),
    ] = None
    truncation_side: Annotated[Literal["left", "right"], doc("Which end of a text is cut.")] = "right"


class PoolingOptions(PoolingParams, kw_only=True):
    """With those that every request has."""

    add_special_tokens: bool = True
    split_special_tokens: Annotated[
        bool, doc("Where a chat template frames the texts, a control token that one of them spells stays text.")
    ] = True
    priority: Annotated[Int64, doc("A request with a lower number runs earlier.")] = 0
    cache_salt: Annotated[
        str, Meta(max_length=1024), doc("Requests share cached prefixes only if their salts are equal.")
    ] = ""

    @classmethod
    def of(cls, params: PoolingParams | None, options: Mapping[str, Any]) -> "PoolingOptions":
        """Checks the types and ranges. `options` replace those of `params`."""
        if not isinstance(params, PoolingParams | None):
            raise InvalidRequestError(f"The settings must be a PoolingParams, not {type(params).__name__}.")
        try:
            return msgspec.convert(msgspec.structs.asdict(params or PoolingParams()) | dict(options), cls)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"Bad pooling parameter: {describe(error)}") from None


class PairFrame(Struct):
    """The special tokens around and between the two texts of a pair."""

    head: list[int] = []
    middle: list[int] = []
    tail: list[int] = []
    has_types: bool = False  # the second text has a token type of its own


class Tokenized(NamedTuple):
    ids: list[int]
    num_truncated: int
    pair_start: int | None = None


class PoolingPreparer:
    """Holds no state that a request changes, so any number of threads may use it."""

    def __init__(self, info: EngineInfo, model: PoolingInfo, text: TextEncoder) -> None:
        self._info, self._model, self._text = info, model, text

    def prepare(self, inputs: Sequence[Prompt | Pair], options: PoolingOptions, name: str) -> list[PreparedRequest]:
        """`name` is what an error calls the inputs."""
        if options.truncate_prompt_tokens == 0:
            raise InvalidRequestError("truncate_prompt_tokens must be at least 1, or -1 for what the model takes.")
        instruction, place = self._instruction(options.prompt_name), 0
        asked = Pooling(self._model.task, options.dimensions, options.use_activation)
        skipped = self._skipped_tokens(instruction, options.add_special_tokens)
        try:
            contents = []
            for place, item in enumerate(inputs):  # noqa: B007
                contents.append(self._read(item, instruction, options.split_special_tokens))
            texts = dict.fromkeys(text for parts in contents for text in parts if isinstance(text, str))
            known = self._text.encode_many(texts, self._info.max_model_len, options.truncation_side)
            requests = []
            for place, parts in enumerate(contents):  # noqa: B007
                ids, truncated, pair_start = self._tokenize(parts, known, options)
                pooling = msgspec.structs.replace(asked, pair_start=pair_start)
                pooling.skipped_tokens = max(0, min(skipped, len(ids) - 1))
                request = Request(0, ids, priority=options.priority, cache_salt=options.cache_salt, pooling=pooling)
                full, resolved = resolve(request, self._info)
                text = unbroken(parts[0]) if len(parts) == 1 and isinstance(parts[0], str) else None
                requests.append(
                    PreparedRequest(request, NO_SAMPLING, resolved, text, full.prompt_token_ids, None, truncated)
                )
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{name}[{place}]: {error}" if len(inputs) > 1 else str(error)) from None
        return requests

    def _instruction(self, name: str | None) -> str:
        prompts = self._model.prompts
        if name is None:
            return prompts.get(self._model.default_prompt_name or "", "")
        if name not in prompts and name not in ROLES:
            names = ", ".join(sorted({*prompts, *ROLES}))
            raise InvalidRequestError(f"This model has no prompt named {name!r}. It has {names}.")
        return next(filter(None, map(prompts.get, ROLES.get(name, [name]))), "")

    def _skipped_tokens(self, instruction: str, add_special_tokens: bool) -> int:
        """As sentence-transformers counts an instruction: alone, with the special tokens before it."""
        if not instruction or self._model.pools_prompt or self._model.message_format or self._model.task != "embed":
            return 0
        ids = self._text.encode(self._cased(instruction), add_special_tokens)
        return len(ids) - (ids[-1] in self._text.tokenizer.all_special_ids)

    def _read(self, item: Prompt | Pair, instruction: str, split_special_tokens: bool) -> list[Text]:
        """Ids as they were given, one text, or the two texts of a pair."""
        if isinstance(item, tuple | list) and item and all(isinstance(text, str) for text in item):
            if len(item) != 2 or self._model.task == "embed":
                raise InvalidRequestError("An input is a text or token ids. Only a classifier takes a pair of texts.")
            texts = list(map(str, item))
        else:
            source = read_prompt(item, add_special_tokens=True)
            if source.images or source.cache_salt:
                raise InvalidRequestError("Here a prompt takes no images and no cache_salt of its own.")
            if not isinstance(source.text, str):
                if instruction:
                    raise InvalidRequestError("The model's instruction cannot go before token ids. Send text.")
                return [source.text]
            texts = [source.text]
        for text in texts:
            refuse_surrogates(text)
        if self._model.message_format:
            if split_special_tokens:
                texts = [self._shield.text(self._cased(text)) for text in texts]
            return [self._text.markers.settled(self._cased(self._render(texts, instruction)))]
        return [self._cased(text) for text in (instruction + texts[0], *texts[1:])]

    def _cased(self, text: str) -> str:
        return text.lower() if self._model.lower_case else text

    def _tokenize(self, parts: list[Text], known: Mapping[str, Encoded], options: PoolingOptions) -> Tokenized:
        limit, side = self._info.max_model_len, options.truncation_side
        length = min(limit, max(options.truncate_prompt_tokens or 0, 0) or limit)
        bodies = [known[part].ids if isinstance(part, str) else part for part in parts]
        complete = all(known[part].complete for part in parts if isinstance(part, str))
        if not isinstance(parts[0], str):
            ids = self._text.truncate(parts[0], length, side)
            result = Tokenized(ids, len(bodies[0]) - len(ids))
        elif self._model.message_format:
            is_cut = len(bodies[0]) > length or not complete
            suffix = self._template_suffix[-length:] if is_cut and side == "right" else []
            ids = _cut(bodies[0], length - len(suffix), side) + suffix
            result = Tokenized(ids, len(bodies[0]) - len(ids))
        else:
            frame = self._pair_frame if len(parts) == 2 else PairFrame(self._text.head, [], self._text.tail)
            result = _framed(bodies, frame if options.add_special_tokens else PairFrame(), length, side)
        if not options.truncate and options.truncate_prompt_tokens is None:
            tokens = len(result.ids) + result.num_truncated
            if not complete:
                raise InvalidRequestError(f"{unread_text(tokens, limit)} {TRUNCATE_ADVICE}")
            if result.num_truncated:
                raise InvalidRequestError(f"{prompt_too_long(tokens, limit)} {TRUNCATE_ADVICE}")
        if not complete:  # what was not read has not been counted
            return result._replace(num_truncated=max(1, result.num_truncated))
        return result

    @functools.cached_property
    def _shield(self) -> Shield:
        return Shield(self._text.markers, str(self._text.tokenizer.chat_template))

    @functools.cached_property
    def _pair_frame(self) -> PairFrame:
        sample = self._text.tokenizer("a", "a", return_special_tokens_mask=True)
        ids, length = sample["input_ids"], len(self._text.encode("a"))
        plain = [place for place, is_special in enumerate(sample["special_tokens_mask"]) if not is_special]
        first, second = plain[0], plain[length]
        has_types = any(sample.get("token_type_ids", ()))
        return PairFrame(ids[:first], ids[first + length : second], ids[plain[-1] + 1 :], has_types)

    def _render(self, texts: Sequence[str], instruction: str) -> str:
        """With the roles that sentence-transformers gives a chat template."""
        turns = [("system", instruction)] if instruction else []
        turns += zip(("query", "document") if len(texts) == 2 else ["user"], texts, strict=True)
        is_flat = self._model.message_format == "flat"
        messages = [{"role": role, "content": it if is_flat else [{"type": "text", "text": it}]} for role, it in turns]
        try:
            return str(
                self._text.tokenizer.apply_chat_template(messages, tokenize=False, **self._model.template_options)
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequestError(f"The model's chat template failed: {unbroken(first_line(error))}") from None

    @functools.cached_property
    def _template_suffix(self) -> list[int]:
        """What the template writes after the last text. The model answers there, so a cut leaves it in place."""
        count = 2 if self._model.size == 1 else 1
        one, other = (self._text.encode(self._render([text] * count, ""))[::-1] for text in ("0", "1 2 3 4"))
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        return [token for token, _ in shared][::-1]


def _framed(bodies: list[Sequence[int]], frame: PairFrame, length: int, side: str) -> Tokenized:
    room = length - len(frame.head) - len(frame.middle) - len(frame.tail)
    if room < 0:
        raise InvalidRequestError(f"truncate_prompt_tokens is {length}, which the special tokens alone exceed.")
    kept = [_cut(body, share, side) for body, share in zip(bodies, _shares(map(len, bodies), room), strict=True)]
    start = frame.head + kept[0] + frame.middle
    ids = start + (kept[1] if len(kept) == 2 else []) + frame.tail
    return Tokenized(ids, sum(map(len, bodies)) - sum(map(len, kept)), len(start) if frame.has_types else None)


def _shares(lengths: Iterable[int], room: int) -> list[int]:
    """The most tokens that each text keeps. Of a pair, the longer is cut first, as the tokenizers library does it."""
    match list(lengths):
        case [first, second]:
            shorter = min(first, second, room // 2)
            return [room - shorter, shorter] if first > second else [shorter, room - shorter]
    return [room]


def _cut(ids: Sequence[int], length: int, side: str) -> list[int]:
    return list(ids[max(0, len(ids) - length) :] if side == "left" else ids[:length])
