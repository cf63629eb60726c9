"""vLLM's routes between text and token ids."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.frontend.api.chat import ChatInput, prompt_ids
from tercet.frontend.api.fields import honoured, read, read_body
from tercet.frontend.api.generation_settings import GenerationSettings, read_prompt_options, refuse_truncation
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai.chat_completions import ChatBody, conversation_of
from tercet.frontend.api.responder import Refusal
from tercet.frontend.api.served import ServedModel

MAX_TOKENIZED_BYTES = 1 << 22
MAX_DETOKENIZED = 1 << 20
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class TokenizeBody(Struct, kw_only=True):
    model: str = ""
    prompt: Annotated[str | None, doc("Text. Or give messages, with the options of a chat.")] = None
    inputs: Annotated[str | None, doc("Text, in place of prompt, for a reply in TGI's form.")] = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Struct, kw_only=True):
    model: str = ""
    tokens: Annotated[list[int], Meta(max_length=MAX_DETOKENIZED)]
    skip_special_tokens: bool = False


def tokenize(model: ServedModel, given: Any) -> Json:
    body = read(given, TokenizeBody)
    model.check_name(body.model)
    if len(msgspec.json.encode(given)) > MAX_TOKENIZED_BYTES:
        raise Refusal(413, f"At most {MAX_TOKENIZED_BYTES:,} bytes are tokenised at once. Send parts.")
    engine = model.engine
    if body.prompt is None:
        ids = prompt_ids(model, read_conversation(model, given, TokenizeBody))
    else:
        # The body may be a completion's, whose settings change no token of its prompt.
        refuse_truncation(honoured(given, TokenizeBody, GenerationSettings))
        ids = engine.tokenize(body.prompt, body.add_special_tokens)
    names = None
    if body.return_token_strs and ids:
        names = engine.tokenizer.convert_ids_to_tokens(ids)
    return {
        "count": len(ids),
        "max_model_len": engine.info.max_model_len,
        "tokens": ids,
        "token_strs": names,
    }


def read_conversation(model: ServedModel, given: Any, *others: type[Struct]) -> ChatInput:
    """Of a chat's body, which may have the fields of `others` too."""
    options = read_prompt_options(model, given, ChatBody, *others)
    return conversation_of(read(given, ChatBody), given, options)


def detokenize(model: ServedModel, given: Any) -> Json:
    body = read_body(given, DetokenizeBody)
    model.check_name(body.model)
    return {"prompt": model.engine.detokenize(body.tokens, body.skip_special_tokens)}


def tokenizer_info(model: ServedModel) -> Json:
    info = {name: getattr(model.engine.tokenizer, name, None) for name in SPECIAL_TOKENS}
    return info | {"chat_template": model.template}
