"""OpenAI's checkpoints on sentences that a person read aloud."""

import contextlib
import runpy
from pathlib import Path

import numpy as np
import pytest

import tercet
from tercet import LLM
from tercet.core.config import EngineConfig
from tercet.frontend.tasks.speech.audio import read_samples
from tercet.frontend.tools.verify.comparisons import check_outputs_equal
from tercet.frontend.tools.verify.reference import Reference
from tercet.frontend.tools.verify.speech import SpeechCase, SpeechCheck
from tests.frontend.speech.recordings import RATE, encoded

pytestmark = pytest.mark.speech

SENTENCES = Path("/usr/share/pocketsphinx/test/data/librivox")


@pytest.fixture(scope="module")
def clips():
    paths = sorted(path for path in SENTENCES.iterdir() if path.suffix == ".wav")
    return [np.concatenate(list(read_samples(path, 60))) for path in paths]


@pytest.fixture(scope="module", params=["openai/whisper-tiny", "openai/whisper-base"])
def llm(request):
    with LLM(request.param, device="cpu") as llm:
        yield llm


def test_tokens_equal_transformers_short_and_over_30_seconds(llm, clips):
    config, reference = EngineConfig(model=llm._engine.info.model), Reference(llm._engine.info.model)
    assert llm._engine.info.weight_bytes < 2.2 * reference.model.num_parameters()  # they are float16 values
    for samples, windows in [(clips[1], 1), (np.concatenate([*clips, clips[0]]), 2)]:
        check = SpeechCheck(llm._engine, (samples, RATE), [SpeechCase("text", {})], 0, 5)
        _, _, expected, actual = zip(*check.comparisons(reference, config, exact=True), strict=True)
        check_outputs_equal(expected, actual, tolerance=1e-3)
        assert len(actual) == windows and "young man" in actual[0].outputs[0].text


def test_a_compressed_file_with_long_silences_gives_its_words_and_no_others(llm, clips):
    hiss = np.random.default_rng(0).normal(0, 1e-3, 70 * RATE).astype(np.float32)
    hiss[30 * RATE :][: len(clips[1])] += clips[1]
    (result,) = llm.transcribe(encoded(hiss, "mp3", "libmp3lame", 22_050, "stereo"))
    (segment,) = result.segments
    assert result.language == "en" and segment.text.startswith(" He was not") and segment.text.endswith("young man.")
    assert 30 <= segment.start < segment.end <= 35


def test_ringing_or_a_tune_before_the_speech_decides_no_language_and_gives_no_words(llm, clips):
    times = np.arange(32 * RATE) / RATE
    ringing = (np.sin(2 * np.pi * 400 * times) + np.sin(2 * np.pi * 450 * times)) * (times % 3 < 1)
    notes = np.random.default_rng(1).choice([262, 294, 330, 349, 392, 440], 64)[(2 * times).astype(int)]
    tune = np.sin(2 * np.pi * notes * times) * np.exp(-3 * (times % 0.5))
    for result in llm.transcribe([(np.concatenate([sound / 5, clips[1]]), RATE) for sound in (ringing, tune)]):
        assert result.language == "en" and result.text.startswith("He was not")


def test_the_example_prints_timed_text(llm, capsys, monkeypatch):
    monkeypatch.setattr(tercet, "LLM", lambda model: contextlib.nullcontext(llm), raising=False)
    monkeypatch.setattr("sys.argv", ["", str(sorted(SENTENCES.glob("*.wav"))[1])])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/transcribe.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("   0.00 He was not")
