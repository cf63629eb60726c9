"""What is done with each window's output. The test plays the model."""

import asyncio
import itertools
import math
import threading
from functools import cache

import numpy as np
import pytest

from tercet import LLM, AsyncLLM, InvalidRequestError, SamplingParams
from tercet.core.protocol.errors import GenerationError
from tercet.core.protocol.messages import SpeechInfo
from tercet.core.protocol.params import TokenParams
from tercet.frontend.outputs import Segment, Transcription
from tercet.frontend.tasks.speech import transcriber as transcriber_module
from tercet.frontend.tasks.speech.subtitles import formatted
from tercet.frontend.tasks.speech.turns import Turns
from tests.checkpoints import VOCAB, tiny_checkpoint
from tests.frontend.scripted import scripted_engine, tokenizer_named
from tests.frontend.speech.recordings import RATE, babble
from tests.helpers import wait_until

END, START, EN, DE, _, TRANSLATE, TRANSCRIBE, _, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS = range(VOCAB, VOCAB + 11)
SURE, UNSURE = -0.1, -2.0


@cache
def words(text):
    return tokenizer_named(tiny_checkpoint("whisper")).encode(text, add_special_tokens=False)


def at(seconds):
    return NO_TIMESTAMPS + 1 + round(seconds * 50)


def whisper(*answers, no_speech=0.01, multilingual=True, languages=(), aborted=None):
    """An `LLM` that answers attempts with these (tokens, logprob), and the list of those attempts.

    It hears these (language, probability) in turn, and after them German. The request whose number is
    `aborted` ends before its last token, as a pause would end it.
    """
    fixed = {"max_initial_timestamp": 10, "begin_suppress_token_ids": [], "language": None, "max_audio_seconds": 60}
    engine, core = scripted_engine(
        tiny_checkpoint("whisper"),
        speech=SpeechInfo(end_token_id=END, no_timestamps_token_id=NO_TIMESTAMPS, multilingual=multilingual, **fixed),
        encoder="image",
        image_shape=(1, 80, 200),
        image_tokens=100,
        vocab_size=at(2) + 1,
        decoder_prompt=[START],
        prompts_need_start=False,
        max_model_len=128,
        defaults=TokenParams(eos_token_ids=[END], temperature=0),
    )
    unused, unheard, attempts = list(answers), list(languages), []
    numbers = itertools.count()

    def answer(request):
        if request.params.allowed_token_ids == [NO_SPEECH]:
            tokens, logprob = [NO_SPEECH], math.log(no_speech)
        elif request.params.allowed_token_ids:
            language, prob = unheard.pop(0) if unheard else (DE, 0.9)
            tokens, logprob = [language], math.log(prob)
        else:
            attempts.append(request)
            if not unused:
                return
            tokens, logprob = unused.pop(0)
        reason = "stop" if tokens[-1] == END else "length"
        if next(numbers) == aborted:
            tokens, reason = tokens[:-1], "abort"
        core.emit(tokens, logprob=logprob, request=request.id)
        core.end(reason, request=request.id)
        core.finish(request=request.id)

    core.on_submit = answer
    return LLM._over(engine), attempts


def test_a_window_starts_at_the_last_whole_segment_and_sees_the_text_so_far():
    first, second = [at(0.1), *words(" the cat"), at(1.2)], [at(0), *words(" lived"), at(0.5)]
    llm, attempts = whisper(
        ([*first, at(1.2), *words(" torn"), END], SURE),
        ([*second, at(0.8), *words(" there"), at(1.9), END], SURE),
        ([at(0), *words(" once"), END], SURE),
    )
    (result,) = llm.transcribe((babble(4.5), RATE), prompt="Hello", task="translate")
    assert (result.text, result.language, result.duration) == ("the cat lived there once", "de", 4.5)
    times = [(each.id, each.seek, each.start, each.end) for each in result.segments]
    assert times == [(0, 0, 0.1, 1.2), (1, 120, 1.2, 1.7), (2, 120, 2.0, 3.1), (3, 320, 3.2, 4.5)]
    assert attempts[1].prompt_token_ids == [PREVIOUS, *words(" Hello"), *first, START, DE, TRANSLATE]


def test_doubtful_text_is_tried_again_warmer_and_then_kept_from_the_next_window():
    repeats, good = [at(0), *words(" the") * 60, END], [at(0), *words(" cat"), END]
    llm, attempts = whisper((repeats, SURE), (good, UNSURE), (good, UNSURE), (good, SURE), (good, SURE))
    (result,) = llm.transcribe((babble(4), RATE), SamplingParams(use_beam_search=True, length_penalty=2), prompt="Hi")
    assert (result.text, [each.temperature for each in result.segments]) == ("cat cat", [0.6, 0])
    assert [each.params.best_of for each in attempts] == [5, None, None, None, 5]
    assert attempts[-1].prompt_token_ids == [START, DE, TRANSCRIBE]

    for params, options in [(SamplingParams(temperature=0.3), {}), (None, {"temperature_fallback": False})]:
        llm, attempts = whisper((words(" the") * 60, SURE))
        (result,) = llm.transcribe((babble(1), RATE), params, **options)
        assert len(attempts) == 1 and result.cut_off and result.segments[0].compression_ratio > 2.4


@pytest.mark.parametrize(("text", "logprob"), [(" you", UNSURE), (" the" * 60, SURE)], ids=["unlikely", "repetitive"])
def test_silence_gives_no_text(text, logprob):
    llm, attempts = whisper(*[([*words(text), END], logprob)] * 2, no_speech=0.9)
    silent, noisy = llm.transcribe([(np.zeros(9 * RATE), RATE), (babble(1), RATE)])
    assert (silent.text, silent.segments, silent.language, noisy.text, len(attempts)) == ("", [], None, "", 1)
    (kept,) = llm.transcribe((np.zeros(RATE), RATE), skip_silence=False, temperature_fallback=False)
    assert kept.text == text.strip() and kept.segments[0].no_speech_prob == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("prob", "logprob", "no_speech", "text"),
    [(0.6, UNSURE, 0.7, "cat cat"), (0.1, SURE, 0.5, "cat cat"), (0.3, SURE, 0.1, "la cat cat")],
    ids=["silence", "no language", "a doubtful language"],
)
def test_the_language_comes_from_a_window_with_speech(prob, logprob, no_speech, text):
    tune, speech = ([at(0), *words(" la"), END], logprob), ([at(0), *words(" cat"), END], SURE)
    heard = [(DE, prob), (EN, 0.9), (DE, 1)]
    llm, attempts = whisper(tune, speech, speech, no_speech=no_speech, languages=heard)
    (result,) = llm.transcribe((babble(6), RATE))
    assert (result.language, result.text) == ("en", text)
    assert attempts[1].prompt_token_ids == [START, EN, TRANSCRIBE] and attempts[2].prompt_token_ids[-2] == EN


@pytest.mark.parametrize(
    ("tokens", "flags"),
    [
        (lambda: [at(0)], [True, False]),
        (lambda: [at(0), *words(" the")], [True, False]),
        (lambda: [at(0), *words(" the"), at(0.5), at(0.5), *words(" cat"), at(1)], [False, True, False]),
        (lambda: [at(0), *words(" the"), at(1), at(1), *words(" cat")], [False, False]),
    ],
    ids=["before any text", "in a segment", "after a segment", "where the next window takes it up"],
)
def test_a_segment_after_which_speech_is_lost_says_so(tokens, flags):
    llm, _ = whisper((tokens(), SURE), ([at(0), *words(" lived"), END], SURE))
    (result,) = llm.transcribe((babble(3), RATE))
    assert [segment.cut_off for segment in result.segments] == flags and result.cut_off == any(flags)
    assert ("NOTE The model ran out of tokens" in formatted(result, "vtt", "transcribe")) == any(flags)
    assert formatted(result, "srt", "transcribe").startswith("1\n") and result.text.endswith("lived")


@pytest.mark.parametrize("aborted", range(4), ids=["language", "text", "no speech", "second attempt"])
def test_a_recording_fails_if_one_of_its_requests_is_aborted(aborted):
    tokens = [*words(" the cat"), END]
    llm, _ = whisper((tokens, UNSURE), (tokens, SURE), aborted=aborted)
    with pytest.raises(GenerationError, match="aborted"):
        llm.transcribe((babble(1), RATE))


def test_long_recordings_that_are_being_read_hold_up_no_clip(monkeypatch):
    llm, _ = whisper(([*words(" cat"), END], SURE))
    read_samples, clip_is_done = transcriber_module.read_samples, threading.Event()

    def slow_after_ten_seconds(audio, limit):
        for second, piece in enumerate(read_samples(audio, limit)):
            assert second < 10 or clip_is_done.wait(30)
            yield piece

    async def run(llm):
        silence = np.zeros(20 * RATE, np.float32), RATE
        long = [asyncio.create_task(llm.transcribe(silence)) for _ in range(llm._engine.shared(Turns).count)]
        await asyncio.sleep(0.2)
        clip = await llm.transcribe((babble(1), RATE))
        clip_is_done.set()
        return clip.text, {(each.text, each.duration) for each in await asyncio.gather(*long)}

    monkeypatch.setattr(transcriber_module, "read_samples", slow_after_ten_seconds)
    assert asyncio.run(run(AsyncLLM._over(llm._engine))) == ("cat", {("", 20)})


def test_an_english_model_is_given_no_language_and_no_task():
    llm, attempts = whisper(([*words(" cat"), END], SURE), multilingual=False)
    assert llm.transcribe((babble(1), RATE))[0].language == "en"
    assert attempts[0].prompt_token_ids == [START, NO_TIMESTAMPS]
    for options in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(InvalidRequestError, match="English only"):
            llm.transcribe(b"", **options)


def test_settings_are_honoured_or_refused_by_name():
    llm, attempts = whisper(*[([*words(" cat"), END], SURE)] * 3)
    for name in ("German", "de-AT", "<|de|>"):
        llm.transcribe((babble(1), RATE), language=name, prompt="the " * 500 + "cat", priority=3, cache_salt="mine")
    assert {(each.prompt_token_ids[-3], each.priority, each.cache_salt) for each in attempts} == {(DE, 3, "mine")}
    assert attempts[0].prompt_token_ids[:-4] == [PREVIOUS, *words(" the" * 500 + " cat")[-63:]]
    for options, cause in [
        ({"language": "klingon"}, "no language 'klingon'. It has en, de, fr"),
        ({"prompt": "a <|endoftext|>"}, "special token"),
        ({"langauge": "en"}, "langauge"),
        ({"sampling_params": SamplingParams(n=2)}, "cannot honour n"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            llm.transcribe((babble(1), RATE), **options)
    with pytest.raises(InvalidRequestError, match=r"Recording 1: .* empty"):
        llm.transcribe([(np.zeros(RATE), RATE), b""])
    with pytest.raises(InvalidRequestError, match="transcri"):
        llm.generate("Hello")
    with pytest.raises(InvalidRequestError, match="generat"):
        LLM._over(scripted_engine()[0]).transcribe(b"")


def test_a_transcription_that_is_left_asks_for_no_more():
    llm, attempts = whisper(*[([at(0), *words(" cat"), END], SURE)] * 3)
    segments = llm.stream_transcription((babble(6), RATE))
    assert next(segments).text == " cat"
    del segments
    assert len(attempts) == 1


def test_only_as_many_windows_begin_as_have_turns_and_a_cancelled_one_gives_its_turn_up():
    llm, attempts = whisper()  # which never answers

    async def run(llm):
        count = llm._engine.shared(Turns).count
        calls = [asyncio.create_task(llm.transcribe((babble(1), RATE))) for _ in range(count + 2)]
        await asyncio.to_thread(wait_until, lambda: len(attempts) == count)
        await asyncio.sleep(0.1)
        assert len(attempts) == count
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        before = len(attempts)
        calls = [asyncio.create_task(llm.transcribe((babble(1), RATE))) for _ in range(count)]
        await asyncio.to_thread(wait_until, lambda: len(attempts) == before + count)

    asyncio.run(run(AsyncLLM._over(llm._engine)))


def test_subtitles_keep_their_text_as_text():
    result = Transcription("", "en", 4000, [Segment(0, 0, 59.9996, 3723.04, " a --> <b>\n\nc", [], 0, 0, 0, 0)])
    assert formatted(result, "srt", "transcribe") == "1\n00:01:00,000 --> 01:02:03,040\na → <b> c\n\n"
    assert formatted(result, "vtt", "transcribe") == "WEBVTT\n\n00:01:00.000 --> 01:02:03.040\na --&gt; &lt;b&gt; c\n\n"
