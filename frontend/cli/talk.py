"""`tercet generate` and `tercet chat`."""

import contextlib
import sys
from typing import Any

import msgspec

from tercet.core.protocol.errors import GenerationError, InvalidRequestError
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.cli.options import ChatFlags, GenerateFlags
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.stream import Stream
from tercet.frontend.inputs.chat import user_message
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.terminal import say, show

Message = dict[str, Any]
KEYS = "Ctrl-C cuts an answer, /clear forgets the conversation, Ctrl-D ends it."
HISTORY_SHARE = 0.75  # of the context; the rest is kept for the answer


def generate(engine: Engine, options: GenerateFlags, params: SamplingParams) -> None:
    if engine.chat_template and not options.raw:
        messages = [*_system(options), user_message(options.prompt, options.image)]
        prepared = engine.prepare_chat(messages, params, allow_paths=True)
    elif options.system is not None:
        raise InvalidRequestError("--system needs a chat template, and none is in use. Put its text in the prompt.")
    else:
        images = {"multi_modal_data": {"image": options.image}} if options.image else {}
        prepared = engine.prepare({"prompt": options.prompt} | images, params, allow_paths=True)
    stream = engine.submit(prepared)
    if options.json:
        show(msgspec.json.encode(stream.result()).decode() + "\n")
    elif params.n > 1:
        show("\n".join(f"[{output.index + 1}] {output.text}\n" for output in stream.result().outputs))
    else:
        _show_answer(stream)


def chat(engine: Engine, options: ChatFlags, params: SamplingParams) -> None:
    if not engine.chat_template:
        raise InvalidRequestError(f"{engine.info.model} has no chat template. Use `tercet generate` with it.")
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # line editing, and earlier lines on the arrow keys

            readline.parse_and_bind("set enable-bracketed-paste on")  # a pasted text is one message
        say(KEYS)
    history: list[Message] = []
    while True:
        try:
            line = input("\n> " if interactive else "").strip()
            if line == "/exit":
                return
            if line == "/clear":
                history.clear()
            elif line:
                _answer(engine, _system(options), history, user_message(line, [] if history else options.image), params)
        except EOFError:
            show("\n" * interactive)
            return
        except (KeyboardInterrupt, InvalidRequestError, GenerationError) as error:
            if not interactive:
                raise
            say(str(error) or f"\n{KEYS}")  # a Ctrl-C that comes just after an answer must not end the conversation


def _answer(
    engine: Engine, system: list[Message], history: list[Message], new: Message, params: SamplingParams
) -> None:
    asked, prepared = _fit(engine, system, [*history, new], params)
    stream = engine.submit(prepared)
    with contextlib.suppress(KeyboardInterrupt) if sys.stdin.isatty() else contextlib.nullcontext():
        _show_answer(stream)
    answer = "".join(output.text for output in stream.snapshot().outputs)  # as far as it went, if it was cut
    history[:] = [*asked, {"role": "assistant", "content": answer}]


def _fit(
    engine: Engine, system: list[Message], messages: list[Message], params: SamplingParams
) -> tuple[list[Message], PreparedRequest]:
    """The latest turns that leave room for an answer."""
    for start in range(0, len(messages) - 1, 2):
        with contextlib.suppress(InvalidRequestError):  # if length is not the cause, the last try raises it too
            prepared = engine.prepare_chat(system + messages[start:], params, allow_paths=True)
            if len(prepared.prompt_token_ids) <= HISTORY_SHARE * engine.info.max_model_len:
                break
    else:
        start = len(messages) - 1
        prepared = engine.prepare_chat(system + messages[start:], params, allow_paths=True)
    if start:
        say(f"(The context is full, so the oldest {start} messages are forgotten.)")
    return messages[start:], prepared


def _show_answer(stream: Stream) -> None:
    try:
        for delta in stream:
            show("".join(output.text for output in delta.outputs))
    finally:
        stream.abort()
        show("\n")
    if delta.outputs and delta.outputs[0].finish_reason == "length" and stream.prepared.params.max_tokens is None:
        say(f"(Cut off at the model's limit, after {delta.num_generated_tokens:,} tokens.)")


def _system(options: ChatFlags) -> list[Message]:
    return [] if options.system is None else [{"role": "system", "content": options.system}]
