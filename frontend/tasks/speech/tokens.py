"""Whisper's special tokens: the prompt for a window, and the timestamps in its output."""

from itertools import pairwise
from typing import NamedTuple

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.pooling import require_task
from tercet.frontend.engine.handle import Engine
from tercet.frontend.inputs.tokenizer import TextEncoder

FRAMES_PER_TIMESTAMP = 2


class TimedTokens(NamedTuple):
    """A segment, in frames from the start of its window."""

    start: int
    end: int
    token_ids: list[int]


class SpeechTokens:
    def __init__(self, engine: Engine) -> None:
        require_task(engine.info, "transcribe")
        speech = engine.info.speech
        assert speech
        self._speech = speech
        self.encoder = TextEncoder(engine.tokenizer)
        self.start = engine.info.decoder_prompt[0]
        # Their order is the same in every Whisper, while some of their names are not.
        self._no_timestamps = speech.no_timestamps_token_id
        translate, transcribe, _, self._previous, self.no_speech = range(self._no_timestamps - 5, self._no_timestamps)
        self._tasks = {"translate": translate, "transcribe": transcribe}
        ids = list(range(self.start + 1, translate))
        names = self.encoder.tokenizer.convert_ids_to_tokens(ids)
        self.languages = {name.strip("<|>"): id_ for name, id_ in zip(names, ids, strict=True)}
        assert engine.vocabulary is not None  # the names above needed a tokenizer
        self._vocabulary = engine.vocabulary
        self.max_context = engine.info.max_model_len // 2 - 1

    def language(self, asked: str | None, task: str) -> str | None:
        """The code of a language that is given by its code, its locale or its name. None if it must be detected."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        name = (asked or self._speech.language or "").strip("<|> ").lower()
        code = TO_LANGUAGE_CODE.get(name, name.replace("_", "-").partition("-")[0])
        if not self._speech.multilingual:
            if code not in ("", "en") or task == "translate":
                raise InvalidRequestError("This model transcribes English only. Use one without .en in its name.")
            return "en"
        if name and code not in self.languages:
            raise InvalidRequestError(f"This model has no language {name[:50]!r}. It has {', '.join(self.languages)}.")
        return code or None

    def context(self, prompt: str | None) -> list[int]:
        """The end of a caller's prompt, as much of it as the model takes."""
        if not prompt or not prompt.strip():
            return []
        ids, _ = self.encoder.encode_up_to(" " + prompt.strip(), False, self.max_context, "left")
        if special := [id_ for id_ in ids if id_ >= self._speech.end_token_id]:
            name = self.encoder.tokenizer.convert_ids_to_tokens(special[0])
            raise InvalidRequestError(f"The prompt holds the special token {name}. Leave it out.")
        return ids[-self.max_context :]

    def opening(self, context: list[int]) -> list[int]:
        return [self._previous, *context, self.start] if context else [self.start]

    def instructions(self, language: str, task: str, timestamps: bool) -> list[int]:
        """What follows the opening."""
        ids = [self.languages[language], self._tasks[task]] if self._speech.multilingual else []
        return ids if timestamps else [*ids, self._no_timestamps]

    def text(self, token_ids: list[int]) -> str:
        words = (id_ for id_ in token_ids if id_ < self._speech.end_token_id)
        return b"".join(map(self._vocabulary.bytes_of, words)).decode(errors="replace").rstrip()

    def split(self, token_ids: list[int], frames: int) -> tuple[list[TimedTokens], int]:
        """The whole segments in a window of `frames`, and the frame at which the next window starts."""
        first = self._no_timestamps + 1
        times = [(id_ - first) * FRAMES_PER_TIMESTAMP for id_ in token_ids]  # negative for text
        cuts = [place for place in range(1, len(times)) if min(times[place - 1], times[place]) >= 0]
        if not cuts:
            end = max(times, default=0)
            return [TimedTokens(0, end if end > 0 else frames, token_ids)], frames
        is_complete = times[-2] < 0 <= times[-1]  # a lone timestamp says that no speech follows
        ends = [*cuts, len(times)] if is_complete else cuts
        spans = [TimedTokens(times[start], times[end - 1], token_ids[start:end]) for start, end in pairwise([0, *ends])]
        return spans, frames if is_complete else spans[-1].end
