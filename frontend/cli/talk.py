"""`tercet generate`, `tercet chat` and `tercet transcribe`."""

import contextlib
import functools
import itertools
import sys
from pathlib import Path
from typing import Any

import msgspec

from tercet.core.protocol.errors import GenerationError, InvalidRequestError
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.cli.options import ChatFlags, GenerateFlags
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.stream import Stream
from tercet.frontend.engine.task import TaskRun
from tercet.frontend.inputs.chat import user_message
from tercet.frontend.inputs.documents import DocumentPage, pages_if_document
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import RequestOutput, npy_in_base64
from tercet.frontend.tasks.pages import read_in_order
from tercet.frontend.tasks.speech.options import Audio, ResponseFormat, SpeechOptions
from tercet.frontend.tasks.speech.subtitles import CUT_OFF, TIMED_FORMATS, formatted
from tercet.frontend.terminal import say, show

Message = dict[str, Any]
KEYS = "Ctrl-C cuts an answer, /clear forgets the conversation, Ctrl-D ends it."
HISTORY_SHARE = 0.75  # of the context; the rest is kept for the answer


def find_document(paths: list[str]) -> tuple[int, list[DocumentPage]] | None:
    """The place of the one document among the images, and its pages."""
    files = [(place, Path(path)) for place, path in enumerate(paths) if Path(path).is_file()]
    documents = [(place, pages) for place, path in files if (pages := pages_if_document(path))]
    if len(documents) > 1:
        raise InvalidRequestError("Give one document at a time, or a folder of them to `tercet batch`.")
    return documents[0] if documents else None


def generate(
    engine: Engine, options: GenerateFlags, params: SamplingParams, document: tuple[int, list[DocumentPage]] | None
) -> None:
    def prepare(images: list[Any]) -> PreparedRequest:
        if engine.chat_template and not options.raw:
            messages = [*_system(options), user_message(options.prompt, images)]
            return engine.prepare_chat(messages, params, allow_paths=True)
        if options.system is not None:
            raise InvalidRequestError("--system needs a chat template, and none is in use. Put its text in the prompt.")
        prompt = {"prompt": options.prompt, "multi_modal_data": {"image": images}}
        return engine.prepare(prompt, params, allow_paths=True)

    if document:
        place, pages = document
        before, after = options.image[:place], options.image[place + 1 :]
        for result in read_in_order(engine, pages, lambda page: prepare([*before, page, *after])):
            if not options.json:
                gap = "\n" if result.index else ""
                show(f"{gap}[page {result.index + 1}]\n")
            _show_result(result, options)
    elif options.json or params.n > 1:
        _show_result(engine.submit(prepare(options.image)).result(), options)
    else:
        _show_answer(engine.submit(prepare(options.image)))


def _show_result(result: RequestOutput, options: GenerateFlags) -> None:
    if options.json:
        show(msgspec.json.encode(result, enc_hook=npy_in_base64).decode() + "\n")
    else:
        label = "[{}] " if len(result.outputs) > 1 else ""
        show("\n".join(f"{label.format(output.index + 1)}{output.text}\n" for output in result.outputs))


def transcribe(
    engine: Engine, audio: Audio, format: ResponseFormat, params: SamplingParams, options: SpeechOptions
) -> None:
    from tercet.frontend.tasks.speech.transcriber import Transcriber  # and numpy, which would delay a start

    options.timestamps |= format in TIMED_FORMATS
    task = Transcriber(engine, audio, params, options).task()
    run = TaskRun(task, functools.partial(engine.submit, wait_for_room=True))
    if format == "text":
        for segment in itertools.chain.from_iterable(run):
            show(f"[{segment.start:.2f} to {segment.end:.2f}] " * options.timestamps + f"{segment.text.strip()}\n")
    else:
        reply = formatted(run.result(), format, options.task)
        show(reply if isinstance(reply, str) else msgspec.json.encode(reply).decode() + "\n")
    if run.value.cut_off:
        say(CUT_OFF)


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
