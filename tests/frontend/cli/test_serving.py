"""What the flags of `tercet serve` offer."""

import json
import math
import os
from pathlib import Path

import pytest

from tercet.core.config import EngineConfig
from tercet.frontend.cli import commands
from tercet.frontend.http import server
from tercet.frontend.http.models.traits import read_traits

CLASSIFIER = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}


@pytest.fixture
def offered(no_model, monkeypatch):
    calls = []
    monkeypatch.setattr(server, "serve_several", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(commands.signal, "signal", lambda *_: None)

    def serve(line, config=""):
        Path("c.yaml").write_text(config)
        assert no_model("serve", *line.split(), "--config", "c.yaml") == 0, no_model.err
        offers, _, _ = calls.pop()
        return {offer.names[0]: offer for offer in offers}

    return serve


def test_flags_hold_for_every_model_unless_its_item_has_its_own(offered):
    config = """
        max-model-len: 64
        models:
          - c
          - {model: 007, served-model-name: [d, e], max_model_len: 1k, no-enable-prefix-caching: true, dtype: half}
          - {model: c, served-model-name: f, load-on-startup: true, hf-overrides: {rope_theta: 5}}
          - {model: g, keep-alive: -1, connect: ipc://core}
    """
    offers = offered("a --seed 3 b", config)
    assert list(offers) == ["a", "b", "c", "d", "f", "g"]
    assert offers["b"].engine == EngineConfig(model="b", seed=3, max_model_len=64)
    own = {"max_model_len": 1000, "enable_prefix_caching": False, "dtype": "float16"}
    assert (offers["d"].engine, offers["d"].names) == (EngineConfig(model="007", seed=3, **own), ["d", "e"])
    assert offers["f"].engine.hf_overrides == {"rope_theta": 5} and offers["g"].connect == ["ipc://core"]
    assert [offers[name].keep_alive for name in "afg"] == [300, math.inf, math.inf]
    assert offered("a --keep-alive 1m")["a"].keep_alive == 60

    by_name = offered("", "models:\n  chat: {model: a, seed: 1}\n  embed: b\n  c: {seed: 2}\n  d:")
    found = [(name, offer.engine.model, offer.engine.seed) for name, offer in by_name.items()]
    assert found == [("chat", "a", 1), ("embed", "b", None), ("c", "c", 2), ("d", "d", None)]


def test_an_item_gives_options_to_a_model_of_the_folder(offered):
    os.makedirs("shelf/a")
    for name in ("a/config.json", "b.gguf"):
        Path("shelf", name).touch()
    offers = offered("--models-dir shelf", "models: [{model: b, seed: 1}]")
    assert offers["b"].engine == EngineConfig(model=os.path.abspath("shelf/b.gguf"), seed=1)
    assert offers["a"].engine == EngineConfig(model=os.path.abspath("shelf/a"))


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        ("a a", "", "Two models have the name 'a'"),
        ("a b --mmproj x", "", "mmproj belongs to one model"),
        ("a b --served-model-name x", "", "--served-model-name belongs to one model"),
        ("a b --keep-alive soon", "", "--keep-alive takes seconds"),
        ("--models-dir .", "", "holds no .gguf file"),
        ("", "models: [{seed: 1}]", "needs a line like `model: NAME`"),
        ("", "models: [{model: a, port: 1}]", "'a': --port holds for the whole server"),
        ("", "models: [{model: a, max-modl-len: 1}]", "Did you mean --max-model-len?"),
        ("", "models: [{model: a, connect: x, seed: 1}]", "seed would have no effect"),
        ("a --metrics-prefix 9-x", "", "Bad --metrics-prefix"),
    ],
)
def test_faults_show_before_anything_starts(no_model, monkeypatch, line, config, message):
    monkeypatch.setattr(commands.signal, "signal", lambda *_: None)
    Path("c.yaml").write_text(config)
    assert message in no_model.refusal("serve", *line.split(), "--config", "c.yaml", "--port", 0, status=2)


@pytest.mark.parametrize(
    ("config", "options", "tasks"),
    [
        ({"model_type": "llama"}, {}, ("generate",)),
        ({"model_type": "llama"}, {"convert": "embed"}, ("embed", "score")),
        ({"model_type": "whisper"}, {}, ("transcribe",)),
        ({"model_type": "bert"}, {}, ("embed", "score")),
        (CLASSIFIER, {}, ("classify",)),
        (CLASSIFIER, {"hf_overrides": {"id2label": {"0": "relevant"}}}, ("classify", "score")),
    ],
)
def test_a_models_tasks_are_known_before_it_loads(tmp_path, config, options, tasks):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").write_bytes(b"12345")
    traits = read_traits(EngineConfig(model=str(tmp_path), **options))
    assert (traits.tasks, traits.file_bytes) == (tasks, 5)


def test_a_gguf_model_is_known_to_take_images_before_it_loads():
    model = str(Path(__file__).parents[2] / "gguf_files" / "pictures" / "gemma3.gguf")
    traits = read_traits(EngineConfig(model=model))
    assert traits.takes_images and traits.context_length > 0
    assert not read_traits(EngineConfig(model=model, limit_mm_per_prompt={"image": 0})).takes_images
