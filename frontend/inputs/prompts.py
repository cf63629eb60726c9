"""Prompts and chats to the token ids and pixels of a request."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from tercet.checkpoints.tokenizer import first_line
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import EngineInfo, Request
from tercet.core.protocol.params import SamplingParams, TokenParams
from tercet.core.protocol.pooling import require_task
from tercet.core.protocol.validation import resolve
from tercet.core.wording import describe
from tercet.frontend.inputs.adapters import AdapterChoice, AdapterStore, read_adapter
from tercet.frontend.inputs.chat import Messages as Messages
from tercet.frontend.inputs.chat.reasoning import TAIL, allow_reasoning, reasoning_of
from tercet.frontend.inputs.chat.syntax import CallSyntaxChoice, ReasoningSyntax
from tercet.frontend.inputs.chat.template import ChatTemplate, without_template
from tercet.frontend.inputs.markers import unbroken
from tercet.frontend.inputs.settings import SettingsEncoder, checked_params, stop_list
from tercet.frontend.inputs.tokenizer import TextEncoder, most_characters, unread_text

if TYPE_CHECKING:
    from tercet.frontend.inputs.vision.processor import Tiles

# Text, ids, or a dict with prompt or prompt_token_ids, multi_modal_data, or encoder_prompt and decoder_prompt.
Prompt = str | list[int] | Mapping[str, Any]
Text = str | list[int]
PROMPT_KEYS = {"prompt", "prompt_token_ids", "multi_modal_data", "cache_salt"}
MAX_TOKENIZED = 1_500_000  # tokens, which a tokenizer makes within 1 GB


@dataclass(slots=True)
class Source:
    """A prompt or a chat in one form. In a chat's text, the markers that its caller typed have breaks in them."""

    text: Text  # a text encoder's input if the model has one, and otherwise the decoder's
    add_special_tokens: bool
    images: list[Any] = field(default_factory=list)
    decoder_text: Text = ""  # beside a text encoder's input
    cache_salt: str = ""
    reasoning: ReasoningSyntax | None = None  # how the model writes it, if a template has shown that
    reasons_first: bool = False  # even without a budget, a constraint starts after the reasoning


@dataclass(slots=True, frozen=True)
class PreparedRequest:
    """A request that has passed validation. It may be submitted any number of times."""

    request: Request  # as asked, and without its id
    params: SamplingParams  # as asked
    resolved: TokenParams  # with the model's defaults, max_tokens and best_of filled in
    prompt: str | None  # the text, after the chat template if there is one
    prompt_token_ids: list[int]  # the decoder's
    encoder_prompt_token_ids: list[int] | None = None
    num_truncated_tokens: int = 0
    image_size: tuple[int, int] | None = None
    model_image_size: tuple[int, int] | None = None
    kept_token_ids: frozenset[int] = frozenset()  # special tokens that stay in the text, for a reply's parser to find
    is_probe: bool = False  # a task asks it only to decide how to go on, so metrics leave it out

    @property
    def num_bytes(self) -> int:
        """About the memory that it holds."""
        tokens = len(self.prompt_token_ids) + len(self.request.encoder_token_ids)
        return 40 * tokens + sum(map(len, self.request.images))


class Preparer:
    """Holds no state that a request changes, so any number of threads may use it."""

    def __init__(
        self,
        info: EngineInfo,
        tokenizer: Any,
        processor_name: str,
        trust_remote_code: bool,
        adapter_store: str | None = None,
    ) -> None:
        self._adapters = AdapterStore(adapter_store) if adapter_store else None
        self._info = info
        self._text = self.text_encoder = TextEncoder(tokenizer)
        self._settings = SettingsEncoder(self._text)
        # A cache of the module's would keep the tokenizers of models that have been unloaded.
        self._load_template = functools.lru_cache(maxsize=16)(functools.partial(ChatTemplate, self._text))
        # An image encoder-decoder's text is only its decoder's prompt, whatever template came with it.
        self.chat_template = "" if info.encoder == "image" else str(getattr(tokenizer, "chat_template", None) or "")
        self._image_processor = None
        self._placeholders = None
        self._complete_prompt = None
        if (info.image_shape is not None and not info.speech) or info.image_token_id is not None:
            from tercet.frontend.inputs.vision.families import family_of
            from tercet.frontend.inputs.vision.placeholders import Placeholders
            from tercet.frontend.inputs.vision.processor import ImageProcessor

            self._complete_prompt = family_of(info.model_type).complete_prompt
            if info.image_shape is not None:
                self._image_processor = ImageProcessor(info, processor_name, trust_remote_code)
            if info.image_token_id is not None:
                self._placeholders = Placeholders(info, self._text)

    def from_prompt(self, prompt: Prompt, add_special_tokens: bool) -> Source:
        if isinstance(prompt, Mapping) and "encoder_prompt" in prompt:
            if self._info.encoder is None:
                raise InvalidRequestError("This model has no encoder, so it takes no encoder_prompt.")
            _check_keys(prompt, {"encoder_prompt", "decoder_prompt", "cache_salt"})
            source = read_prompt(prompt["encoder_prompt"], add_special_tokens)
            decoder = read_prompt("" if prompt.get("decoder_prompt") is None else prompt["decoder_prompt"], False)
            source.images += decoder.images
            source.cache_salt = prompt.get("cache_salt") or source.cache_salt or decoder.cache_salt
            if self._info.encoder == "text":
                source.decoder_text = decoder.text
            elif source.text:
                raise InvalidRequestError("This model's encoder reads only an image. Give the text as decoder_prompt.")
            else:
                source.text = decoder.text
            return source
        return read_prompt(prompt, add_special_tokens)

    def template(
        self, text: str | None, tools: Sequence[Any] | None, call_syntax: CallSyntaxChoice | None = None
    ) -> ChatTemplate | None:
        """The template with this text, or else the model's own, if it has one. It may have another for tools."""
        tokenizer = self._text.tokenizer
        if not text and not self.chat_template:
            return None
        try:
            text = tokenizer.get_chat_template(text or None, tools or None)
        except ValueError as error:
            raise InvalidRequestError(first_line(error)) from None
        return self._load_template(text, call_syntax)

    def from_chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Any] | None = None,
        documents: Sequence[Any] | None = None,
        chat_template: str | ChatTemplate | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        split_special_tokens: bool = True,
        reasoning: ReasoningSyntax | None = None,
    ) -> Source:
        """`reasoning` is given by a caller that will take the reasoning out of the reply."""
        template = chat_template if isinstance(chat_template, ChatTemplate) else self.template(chat_template, tools)
        if template is None:
            if self._info.pooling or self._info.speech:
                require_task(self._info, "generate")
            if self._info.encoder is None:
                raise InvalidRequestError("This model has no chat template. Give it a plain prompt, or a template.")
            alone = without_template(messages)
            if alone is None or tools or documents or chat_template_kwargs or continue_final_message:
                raise InvalidRequestError("This model has no chat template, so it takes one user message and no more.")
            text, images = alone
            if split_special_tokens and self._info.encoder == "text":  # beside an image, markers name the task
                markers = self._text.markers
                text = markers.settled(markers.as_text(text))
            return Source(text, True, images)
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        text, images = template.render(
            messages,
            tools or (),
            self._placeholders.marker if self._placeholders else None,
            chat_template_kwargs or {},
            split_special_tokens,
            documents=documents or None,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return Source(
            text, add_special_tokens, images, reasoning=reasoning or template.reasoning, reasons_first=bool(reasoning)
        )

    def tokenize(self, source: Source) -> list[int]:
        tiles = self._read_images(source.images, allow_paths=False)
        ids = self._placeholders.widen(source.text, tiles) if self._placeholders and tiles else source.text
        if isinstance(ids, str):
            special = source.add_special_tokens and self._info.encoder != "image"
            ids, complete = self._text.encode_up_to(ids, special, MAX_TOKENIZED, "right")
            if len(ids) > MAX_TOKENIZED:
                raise InvalidRequestError(f"The text has over {MAX_TOKENIZED:,} tokens. Send it in parts.")
            if not complete:
                raise InvalidRequestError(
                    f"The text has over {most_characters(MAX_TOKENIZED):,} characters. Send it in parts."
                )
        return ids

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        if not all(0 <= token < self._info.vocab_size for token in token_ids):
            raise InvalidRequestError(f"Token ids run from 0 to {self._info.vocab_size - 1}.")
        decode = self._text.tokenizer.decode
        return str(decode(token_ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False))

    def prepare(
        self,
        source: Source,
        params: SamplingParams,
        priority: int,
        cache_salt: str,
        allow_paths: bool,
        adapter: AdapterChoice = None,
        stop_at_context: bool = False,
    ) -> PreparedRequest:
        info, params = self._info, checked_params(params)
        makes_text = params.detokenize and self._text.has_tokenizer
        if info.stop_strings and makes_text and not params.ignore_eos:
            params.stop = [*stop_list(params), *info.stop_strings]
        if info.speech:
            require_task(info, "generate")
        request = Request(0, params=self._token_params(source, params), priority=priority)
        request.adapter = adapter = read_adapter(adapter, self._adapters)
        request.cache_salt = cache_salt or source.cache_salt
        request = _as_the_core_reads(request)
        request.adapter = adapter  # this very object, which keeps the copy of its files
        tiles = self._read_images(source.images, allow_paths)
        request.images = [pixels for image in tiles for pixels in image.pixels]
        if info.max_image_tokens:
            request.image_sizes = [image.size for image in tiles for _ in image.pixels]
        ids, truncated = self._fit(source, tiles, params)
        if info.encoder == "text":
            request.encoder_token_ids = ids
            request.prompt_token_ids, _ = self._ids(source.decoder_text, False, info.max_model_len)
        else:
            request.prompt_token_ids = ids
        if stop_at_context:
            request = self._within_context(request, params)
        full, resolved = resolve(request, info)
        return PreparedRequest(
            request=request,
            params=params,
            resolved=resolved,
            prompt=unbroken(source.text) if isinstance(source.text, str) else None,
            prompt_token_ids=full.prompt_token_ids,
            encoder_prompt_token_ids=request.encoder_token_ids or None,
            num_truncated_tokens=truncated,
            image_size=tiles[0].image_size if tiles else None,
            model_image_size=tiles[0].size[::-1] if tiles else None,
        )

    def _within_context(self, request: Request, asked: SamplingParams) -> Request:
        """Lower `max_tokens` to the room that the prompt leaves."""
        info = self._info
        if request.params is None or asked.max_tokens is None:
            return request
        if asked.truncate_prompt_tokens == -1:  # the prompt was cut to leave room, and may be cut to nothing
            return request
        if len(info.decoder_prompt) + len(request.prompt_token_ids) + asked.max_tokens <= info.max_model_len:
            return request
        shortest = replace(request.params, max_tokens=None, min_tokens=None)
        full, _ = resolve(replace(request, params=shortest), info)  # with the tokens that begin a decoder's prompt
        room = min(asked.max_tokens, info.max_model_len - len(full.prompt_token_ids))
        params = replace(request.params, max_tokens=room)
        if params.min_tokens is not None and params.min_tokens <= asked.max_tokens:
            params.min_tokens = min(params.min_tokens, room)
        return replace(request, params=params)

    def _token_params(self, source: Source, params: SamplingParams) -> TokenParams:
        result = self._settings.to_token_params(params)
        has_reasoning = source.reasons_first or params.thinking_token_budget is not None
        if has_reasoning and self._text.has_tokenizer and (syntax := reasoning_of(params, source.reasoning)):
            text = source.decoder_text if self._info.encoder == "text" else source.text
            if not isinstance(text, str):
                text = self.detokenize(text[-TAIL:], skip_special_tokens=False)
            allow_reasoning(result, text, syntax, self._text.added_tokens)
        return result

    def _read_images(self, sources: list[Any], allow_paths: bool) -> list["Tiles"]:
        if not sources:
            return []
        if self._image_processor is None:
            raise InvalidRequestError("This model takes no images.")
        if len(sources) > (limit := self._info.max_images):
            raise InvalidRequestError(f"The prompt has {len(sources)} images, but limit_mm_per_prompt allows {limit}.")
        return [self._image_processor(source, allow_paths) for source in sources]

    def _fit(self, source: Source, tiles: list["Tiles"], params: SamplingParams) -> tuple[list[int], int]:
        """The ids of the main text, and how many were cut from it."""
        info, text, length = self._info, source.text, params.truncate_prompt_tokens
        limit = info.max_encoder_len if info.encoder == "text" else info.max_model_len
        side = params.truncation_side or ("right" if info.encoder == "text" else "left")
        if length == -1:
            output = 1 if params.max_tokens is None else params.max_tokens
            start_token = 1 if info.encoder else 0
            length = limit if info.encoder == "text" else max(1, limit - output - start_token)
        if self._complete_prompt is not None and isinstance(text, str):
            text = self._complete_prompt(text)
        special = source.add_special_tokens and info.encoder != "image"
        places = self._placeholders
        whole, complete = self._ids(places.widen(text, tiles) if places else text, special, limit, length, side)
        ids = whole if length is None else self._text.truncate(whole, length, side)
        if places and length is not None and ids.count(places.token_id) != places.count(tiles):
            raise InvalidRequestError("truncate_prompt_tokens would cut an image. Shorten the prompt's text.")
        return ids, max(len(whole) - len(ids), 0 if complete else 1)

    def _ids(
        self, text: Text, special: bool, limit: int, length: int | None = None, side: str = "left"
    ) -> tuple[list[int], bool]:
        """The ids, and whether they are those of the whole text. If not, the caller has asked for a cut."""
        if not isinstance(text, str):
            return text, True
        if not text and not special:
            return [], True
        ids, complete = self._text.encode_up_to(text, special, limit, side)
        if not complete and (length is None or length > limit):
            raise unread_text(len(ids), limit)
        return ids, complete


def read_prompt(prompt: Any, add_special_tokens: bool) -> Source:
    if not isinstance(prompt, Mapping):
        return Source(prompt if isinstance(prompt, str) else _read_ids(prompt), add_special_tokens)
    _check_keys(prompt, PROMPT_KEYS)
    text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
    if not isinstance(text, str | None):
        raise InvalidRequestError(f"prompt must be a string, not {type(text).__name__}.")
    data = prompt.get("multi_modal_data") or {}
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        raise InvalidRequestError('multi_modal_data must be {"image": ...}, with an image or a list of them.')
    images = [] if data.get("image") is None else data["image"]
    images = list(images) if isinstance(images, list | tuple) else [images]
    content = (text or "") if ids is None else _read_ids(ids)
    return Source(content, add_special_tokens, images, cache_salt=prompt.get("cache_salt") or "")


def _read_ids(ids: Any) -> list[int]:
    try:
        if isinstance(ids, bytes):
            raise TypeError
        return list(map(operator.index, ids))
    except TypeError:
        raise InvalidRequestError("A prompt must be a string, a list of token ids, or a dict that holds one.") from None


def _check_keys(prompt: Mapping[str, Any], known: set[str]) -> None:
    if unknown := [key for key in prompt if key not in known]:
        raise InvalidRequestError(f"A prompt has no key {unknown[0]!r}. It takes {', '.join(sorted(known))}.")


def _as_the_core_reads(request: Request) -> Request:
    """A frame that broke the schema would cost every caller the connection, so it is caught here."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=Request)
    except (msgspec.MsgspecError, TypeError, OverflowError, UnicodeError, RecursionError) as error:
        raise InvalidRequestError(f"Bad request: {describe(error)}".replace("`params.", "`")) from None
