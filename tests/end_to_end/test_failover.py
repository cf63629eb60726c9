"""Real models, whose requests lose their core again and again. The soak test kills the processes themselves."""

import contextlib
import itertools
import shutil

import pytest
import safetensors.torch
from PIL import Image

from tercet import LLM, EngineError, SamplingParams
from tercet.core.client.connection import Connection
from tercet.core.config import EngineConfig
from tercet.workers.loader.checkpoint import open_checkpoint
from tests.adapters import save_adapter
from tests.checkpoints import tiny_checkpoint
from tests.end_to_end.test_recovery import CONSTRAINT, LENGTH, STYLES, outcome
from tests.frontend.speech.recordings import babble, encoded
from tests.machines import Machine

PARAMS = [
    *(SamplingParams(**LENGTH, **style) for style in STYLES),
    SamplingParams(**LENGTH, temperature=1, seed=4, structured_outputs=CONSTRAINT, frequency_penalty=0.5),
]
TEXTS = [f"Request number {number}, which is long enough to fill a block" for number in range(len(PARAMS))]


@pytest.fixture
def compare(tmp_path, monkeypatch):
    def compare(model, work, cuts=(1, 9), **options):
        """Two replicas are one core, without a cache. A connection ends in place of each delivery in `cuts`."""
        deliveries, dispatch = itertools.count(), Connection._dispatch

        def cut(connection, outputs):
            if (outputs.ids or outputs.vectors) and next(deliveries) in cuts:
                raise EngineError("The link is cut.")
            dispatch(connection, outputs)

        options |= {"enable_prefix_caching": False, "num_kv_blocks": 400}
        with contextlib.closing(Machine(model, tmp_path, **options)) as machine:
            machine.wait_ready()
            with LLM.connect([machine.endpoint] * 2) as llm:
                expected = work(llm)
                monkeypatch.setattr(Connection, "_dispatch", cut)
                assert work(llm) == expected
                assert sum(replica.losses for replica in llm.stats().replicas) == len(cuts)

    return compare


def test_every_way_of_sampling_goes_on_with_drafts(compare):
    model = tiny_checkpoint("llama")
    compare(model, lambda llm: outcome(llm.generate(TEXTS, PARAMS)), speculative_config={"model": str(model)})


def test_adapters_go_on(compare):
    model = tiny_checkpoint("llama")
    compare(
        model,
        lambda llm: outcome(llm.generate(TEXTS, PARAMS, lora_request="a")),
        lora_modules=[f"a={save_adapter(model)}"],
    )


def test_images_go_on(compare):
    image = {"image": Image.new("RGB", (40, 30), "red")}
    prompts = [{"prompt": f"<image>{text}", "multi_modal_data": image} for text in TEXTS]
    compare(tiny_checkpoint("idefics3"), lambda llm: outcome(llm.generate(prompts, PARAMS)))


def test_a_transcription_goes_on(compare):
    params, sound = SamplingParams(max_tokens=20), encoded(babble(2.5, seed=1))
    compare(tiny_checkpoint("whisper"), lambda llm: llm.transcribe(sound, params, temperature_fallback=False), (2, 5))


def test_embeddings_go_on(compare):
    compare(
        tiny_checkpoint("llama"), lambda llm: [r.outputs.embedding for r in llm.embed(TEXTS)], (0,), convert="embed"
    )


def test_the_digest_tells_weights_apart_but_not_copies(tmp_path):
    def digest(model, **options):
        return open_checkpoint(EngineConfig(model=str(model), **options)).digest()

    copy = shutil.copytree(model := tiny_checkpoint("llama"), tmp_path / "copy")
    assert digest(copy) == digest(model)
    weights = safetensors.torch.load_file(copy / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] + 1e-3
    safetensors.torch.save_file(weights, copy / "changed", {"format": "pt"})
    (copy / "changed").replace(copy / "model.safetensors")
    others = [{"quantization": "int8"}, {"hf_overrides": {"rms_norm_eps": 0.1}}, {"load_format": "dummy"}]
    merged = [digest(save_adapter(model, seed)) for seed in range(2)]
    assert len({digest(copy), digest(model), *merged, *(digest(model, **options) for options in others)}) == 7
