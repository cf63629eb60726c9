"""A tiny random Whisper through the real processes: against transformers, and from every entry point."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

import openai
import pytest

from tercet import LLM, AsyncLLM
from tercet.core.config import EngineConfig
from tercet.frontend.engine.handle import Engine
from tercet.frontend.http import exchange
from tercet.frontend.tools.verify import run as verify
from tests.checkpoints import tiny_checkpoint
from tests.frontend.command_line import read_records, write_lines
from tests.frontend.http.conftest import browser, tab  # noqa: F401
from tests.frontend.http.servers import server_thread
from tests.frontend.scripted import scripted_engine
from tests.frontend.speech.recordings import babble, encoded
from tests.helpers import wait_until

SHORT, LONG = encoded(babble(1.5)), encoded(babble(5.3, seed=1))
ROUTE = "/v1/audio/transcriptions"
ONCE = {"temperature_fallback": False}  # random weights are always in doubt


@pytest.fixture(scope="module")
def engine():
    options = {"device": "cpu", "max_audio_seconds": 100, "num_speculative_tokens": 2}  # drafts must change nothing
    return Engine.start(EngineConfig(model=tiny_checkpoint("whisper"), **options))


@pytest.fixture(scope="module", autouse=True)
def server(engine):
    with server_thread(engine, enable_log_requests=True) as caller:
        yield caller


@pytest.fixture(scope="module")
def expected(engine):
    short, long = LLM._over(engine).transcribe([SHORT, LONG], **ONCE)
    assert short.text and len({segment.seek for segment in long.segments}) > 2
    return short, long


@pytest.fixture
def tercet(no_model, engine):
    no_model.engine = engine
    Path("short.wav").write_bytes(SHORT)
    Path("long.wav").write_bytes(LONG)
    return no_model


@pytest.mark.parametrize("audio", [[], ["--audio", "long.wav"]], ids=["short", "long"])
def test_verify_finds_transformers_tokens_and_logprobs(tercet, engine, monkeypatch, audio):
    monkeypatch.setattr(verify, "start_engine", lambda _: contextlib.nullcontext(engine))
    write_lines("prompts", "the little house")
    assert tercet("verify", tiny_checkpoint("whisper"), "--prompts", "prompts", *audio) == 0, tercet.out
    assert tercet.out.count("equal") >= (15 if audio else 5)


def test_verify_notices_another_model(tercet, engine, monkeypatch):
    monkeypatch.setattr(verify, "start_engine", lambda _: contextlib.nullcontext(engine))
    assert tercet("verify", tiny_checkpoint("whisper", activation_function="relu")) == 1
    assert "DISAGREES" in tercet.out


def test_keys_do_not_share_an_encoded_window_and_a_slow_stream_pings(engine, monkeypatch):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.0001)
    monkeypatch.setattr(engine, "close", lambda: None)
    recording = encoded(babble(1, seed=5))

    def encoder_runs(key):
        before = caller.get("/stats", headers={"x-api-key": key}).json()["total"]["encoder_runs"]
        form = {"temperature_fallback": "false", "stream": "true", "cache_salt": "team"}
        reply = caller.post(ROUTE, data=form, files={"file": recording}, headers={"x-api-key": key})
        assert reply.text.startswith(": ping\n\n") and reply.text.endswith("data: [DONE]\n\n")
        return caller.get("/stats", headers={"x-api-key": key}).json()["total"]["encoder_runs"] - before

    with server_thread(engine, api_key=["alice", "bob"]) as caller:
        assert [encoder_runs(key) for key in ("alice", "alice", "bob")] == [1, 0, 1]


def test_a_window_is_encoded_once_for_its_language_its_text_and_every_retry(engine):
    llm = LLM._over(engine)
    before = llm.stats().total.encoder_runs
    (result,) = llm.transcribe(encoded(babble(1, seed=2)))
    assert result.segments[0].temperature == 1 and llm.stats().total.encoder_runs == before + 1


def test_streams_and_asyncio_give_the_same(engine, expected):
    async def run(llm):
        return await llm.transcribe(SHORT, **ONCE), [each async for each in llm.stream_transcription(LONG, **ONCE)]

    assert asyncio.run(run(AsyncLLM._over(engine))) == (expected[0], expected[1].segments)
    assert list(LLM._over(engine).stream_transcription(LONG, **ONCE)) == expected[1].segments


def test_openais_client_gets_every_format(server, engine, expected):
    short, long = expected
    with server.sdk() as client:

        def ask(audio, route=client.audio.transcriptions, **fields):
            return route.create(model="", file=("a.wav", audio), temperature=0, extra_body=ONCE, **fields)

        assert (ask(SHORT).text, ask(SHORT, response_format="text")) == (short.text, short.text + "\n")
        verbose = ask(LONG, response_format="verbose_json", timestamp_granularities=["segment"])
        type(verbose).model_validate(verbose.to_dict())
        assert (verbose.text, verbose.duration, verbose.usage.seconds) == (long.text, 5.3, 6)
        assert [(each.start, each.tokens) for each in verbose.segments] == [(s.start, s.tokens) for s in long.segments]
        assert verbose.language == {"en": "english", "de": "german", "fr": "french"}[long.language]
        for format, start in [("srt", "1\n00:00:00,"), ("vtt", "WEBVTT\n\n00:00:00.")]:
            subtitles = ask(LONG, response_format=format)
            assert subtitles.startswith(start) and subtitles.count(" --> ") == len(long.segments)
        *deltas, done = ask(LONG, stream=True)
        assert len(deltas) == len(long.segments) and "".join(each.delta for each in deltas) == done.text == long.text
        (english,) = LLM._over(engine).transcribe(SHORT, task="translate", prompt="12", **ONCE)
        assert ask(SHORT, client.audio.translations, prompt="12").text == english.text != short.text
        with pytest.raises(openai.BadRequestError, match="none of WAV"):
            ask(b"no sound" * 9, stream=True)
    assert "multipart/form-data" in server.get("/openapi.json").json()["paths"][ROUTE]["post"]["requestBody"]["content"]


def test_a_reply_that_ran_out_of_tokens_says_so_in_every_format(server, tercet):
    def ask(**fields):
        return server.post(ROUTE, data={"max_tokens": 2, **ONCE, **fields}, files={"file": ("a.wav", SHORT)})

    assert {ask(response_format=name).json()["finish_reason"] for name in ("json", "verbose_json")} == {"length"}
    assert {ask(response_format=name).headers["X-Finish-Reason"] for name in ("text", "srt", "vtt")} == {"length"}
    *_, delta, done = (json.loads(line[6:]) for line in ask(stream=True).text.splitlines() if "{" in line)
    assert delta["finish_reason"] == done["finish_reason"] == "length"
    assert tercet("transcribe", "m", "short.wav", "--max-tokens", 2) == 0 and "ran out of tokens" in tercet.err
    write_lines("in", {"audio": "short.wav", "response_format": "srt", "max_tokens": 2})
    assert tercet("batch", "m", "-i", "in", "-o", "out") == 0
    assert read_records()["1"]["response"]["body"]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "whisper-1"}, 404, "no model 'whisper-1'"),
        ({"response_format": "doc"}, 400, "response_format"),
        ({"temperature": "warm"}, 400, "temperature"),
        ({"timestamp_granularities[]": "word", "response_format": "verbose_json"}, 400, "only segment"),
        ({"include[]": "logprobs"}, 400, "include is not supported"),
        ({"keywords[]": "Tercet"}, 400, "keywords is not supported"),
        ({"vad_filter": "false", "translate": "true"}, 400, "translate is not supported"),
        ({"stream": "true", "response_format": "srt"}, 400, "cannot be srt"),
        ({"beam_size": "5"}, 400, "beam_size is not supported"),
        ({"use_beam_search": "True", "n": "2", "top_k": "4"}, 400, "cannot honour top_k"),
        ({"file": "again"}, 400, "twice"),
    ],
)
def test_a_bad_field_is_refused_by_name(server, fields, status, cause):
    reply = server.post(ROUTE, data=fields, files={"file": ("a.wav", SHORT)})
    assert reply.status_code == status and cause in reply.json()["error"]["message"], reply.text


def test_a_requests_line_in_the_log_has_its_seconds_and_tokens(server, expected, caplog):
    caplog.set_level("INFO", "tercet")
    server.post(ROUTE, data=ONCE, files={"file": ("a.wav", SHORT)})
    wait_until(lambda: f"audio_seconds=1.5 output_tokens={expected[0].num_generated_tokens} " in caplog.text)


def test_a_body_that_is_no_upload_is_refused(server, tmp_path):
    (path := tmp_path / "private.wav").write_bytes(SHORT)
    assert "multipart/form-data" in server.refusal(ROUTE, file=str(path))
    assert "the recording itself" in server.post(ROUTE, files={"file": (None, str(path))}).text
    for body in (b"nonsense", b"--x\r\n\r\nno headers\r\n--x--", b'--x\r\nContent-Disposition: form-data; name="file"'):
        reply = server.post(ROUTE, content=body, headers={"Content-Type": "multipart/form-data; boundary=x"})
        assert reply.status_code == 400, reply.text
    too_long = server.post(ROUTE, files={"file": ("a.wav", encoded(babble(101), codec="pcm_u8", rate=1000))})
    assert too_long.status_code == 400 and "max_audio_seconds is 100" in too_long.text
    assert "transcri" in server.refusal("/v1/completions", prompt="Hello")
    assert "only task is transcribe" in server.refusal("/v1/responses", instructions="Be brief.", input="Hello")


def test_a_caller_that_leaves_ends_its_work_and_gives_up_its_room(server, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_HELD_BYTES", 1)
    before, files = server.stats()["total"]["encoder_runs"], {"file": ("a.wav", encoded(babble(99, seed=3)))}
    with server.stream("POST", ROUTE, data={"stream": "true"}, files=files) as reply:
        assert reply.status_code == 200
        assert server.post(ROUTE, files={"file": ("a.wav", SHORT)}).status_code == 429
    server.idle()
    assert server.post(ROUTE, files={"file": ("a.wav", SHORT)}).status_code == 200
    assert server.idle()["total"]["encoder_runs"] < before + 25


def test_the_command_prints_text_or_subtitles(tercet, expected):
    assert tercet("transcribe", "m", "short.wav", "--no-temperature-fallback") == 0
    assert tercet.out == expected[0].text + "\n"
    assert tercet("transcribe", "m", "long.wav", "--no-temperature-fallback", "--response-format", "verbose_json") == 0
    assert json.loads(tercet.out)["text"] == expected[1].text
    assert "lost.wav" in tercet.refusal("transcribe", "m", "lost.wav")


def test_a_folder_of_recordings_resumes_and_a_bad_file_fails_alone(tercet, expected):
    Path("in/sub").mkdir(parents=True)
    for name, content in {"a.WAV": SHORT, "sub/b.mpeg": LONG, "c.m4a": b"broken", "notes.txt": b"Hi"}.items():
        Path("in", name).write_bytes(content)
    words = "batch", "m", "-i", "in", "-o", "out", "--format", "flat", "--no-temperature-fallback"
    assert tercet(*words) == tercet(*words) == 3 and len(tercet.started) == 1
    records = read_records()
    assert [records[name]["text"] for name in ("a.WAV", "sub/b.mpeg")] == [each.text for each in expected]
    assert "damaged" in records["c.m4a"]["error"]["message"] and "only transcribes" in str(records["notes.txt"])
    assert "its settings changed" in tercet.refusal(*words, "--language", "de")
    Path("in/a.WAV").write_bytes(LONG)
    assert "its prompt changed" in tercet.refusal(*words)


def test_without_the_audio_extra_no_row_is_recorded_as_failed(tercet, monkeypatch):
    words = "batch", "m", "-i", "short.wav", "-o", "out", "--no-temperature-fallback"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "av", None)
        assert "tercet[audio]" in tercet.refusal("transcribe", "m", "short.wav")
        assert tercet(*words) == 1 and "tercet[audio]" in tercet.err
    assert tercet(*words) == 0


def test_lines_name_recordings(tercet, expected):
    body = {"file": "long.wav", "response_format": "srt"}
    lines = [{"audio": "long.wav", "timestamps": True}, {"url": ROUTE, "body": body}, {"audio": "short.wav", "lang": 1}]
    write_lines("in", *lines, {"audio": "lost.wav"})
    assert tercet("batch", "m", "-i", "in", "-o", "out", "--no-temperature-fallback") == 3
    records = read_records()
    timed, subtitles = (records[name]["response"]["body"] for name in "12")
    assert len(timed["segments"]) == subtitles["text"].count(" --> ") == len(expected[1].segments)
    assert "no field 'lang'" in records["3"]["error"]["message"] and "no file" in records["4"]["error"]["message"]

    tercet.engine, _ = scripted_engine()
    assert tercet("batch", "m", "-i", "short.wav", "-o", "text") == 3 and "generat" in tercet.err
    write_lines("in", {"prompt": "Hello"})
    assert "--language is for recordings" in tercet.refusal("batch", "m", "-i", "in", "-o", "-", "--language", "de")


@pytest.mark.browser
def test_the_page_takes_a_recording(server, engine, tab, tmp_path):  # noqa: F811
    (path := tmp_path / "<b>talk.wav").write_bytes(encoded(babble(2)))
    tab.visit(server.url)
    tab.send("")
    tab.until("#draft-error", "Add a recording first.")
    (second := tmp_path / "second.wav").write_bytes(SHORT)
    tab.attach(path, second)
    tab.until("#draft-error", "second.wav was not added: this model takes one recording at a time.")
    assert tab.text("#attach") == "Recording" and tab.ask("names", temperature=0.01, length=9)
    assert tab.text(".question") == "<b>talk.wavnames" and "ran out of tokens" in tab.text(".note")
    for content, note in [(encoded(0 * babble(2)), "The model heard no speech."), (b"no sound" * 9, "none of WAV")]:
        (path := tmp_path / f"{len(content)}.wav").write_bytes(content)
        tab.attach(path)
        assert not tab.ask("") and note in tab.text(".note")


def test_a_transcription_names_the_version_of_its_weights(engine, expected):
    llm = LLM._over(engine)
    version = llm.load_weights(tiny_checkpoint("whisper"))
    (result,) = llm.transcribe([SHORT], **ONCE)
    assert (result.text, result.weight_version) == (expected[0].text, version)
    assert expected[0].weight_version == "0" != version
