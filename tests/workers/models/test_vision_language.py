"""Pictures in prompts, through the real frontend's preparation, scheduler and runner in one process."""

import shutil
from functools import cache

import pytest
import torch
import transformers
from msgspec.structs import replace

from tercet import SamplingParams
from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.validation import image_runs
from tercet.frontend.inputs.prompts import Preparer
from tercet.frontend.tools.verify.reference import with_one_picture_mask
from tercet.testing import Reference
from tests.sweeps import sweep
from tests.vision_checkpoints import FAMILIES, TEXT, picture, transformers_inputs, vision_checkpoint
from tests.workers.step.test_runner import Worker, restore_torch  # noqa: F401

STORY = "Once upon a time there was a little house at the end of the road, and in the house there lived a cat. "
CHATS = [
    [picture(61, 37), "What is it?"],
    [STORY, picture(20, 90), " and\n", picture(300, 280), "\nCompare them."],
    [picture(5, 9), STORY],
]


class Engine(Worker):
    def __init__(self, family, folder=None, **options):
        self.folder = folder or vision_checkpoint(family)
        super().__init__(folder=self.folder, **{"ops_backend": "cpu", "max_num_seqs": 8} | options)
        self.tokenizer = open_tokenizer(self.folder, None, False)
        self.preparer = Preparer(self.info, self.tokenizer, self.folder, False)

    def source(self, parts):
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
        return self.preparer.from_chat([{"role": "user", "content": content}])

    def request(self, key, parts, **params):
        params = SamplingParams(**{"max_tokens": 8, "temperature": 0, "ignore_eos": True} | params)
        return replace(self.preparer.prepare(self.source(parts), params, 0, "", False).request, id=key)


engine_of = cache(Engine)


# Gemma 4's other two sizes have its tower and its masks, and test_mmproj.py has the two together.
COMPARED = [name for name in FAMILIES if name != "gemma4"]


@pytest.mark.parametrize("family", sweep(COMPARED, usual=["llava", "mistral3", "gemma3", "qwen3_vl"]))
def test_prompts_and_outputs_equal_transformers(family):
    engine = engine_of(family)
    requests = [engine.request(key, parts, prompt_logprobs=0) for key, parts in enumerate(CHATS)]
    heard = engine.simulation({"max_num_batched_tokens": 23}).run(*requests)
    model = transformers.AutoModelForImageTextToText.from_pretrained(engine.folder, attn_implementation="eager")
    model = with_one_picture_mask(model)
    for request, parts in zip(requests, CHATS, strict=True):
        source = engine.source(parts)
        inputs = transformers_inputs(engine.folder, source.text, source.images)
        assert request.prompt_token_ids == inputs["input_ids"][0].tolist()
        scores = model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])
        assert [entry.logprob for entry in heard[request.id].scores] == pytest.approx(scores[:, 0].tolist(), abs=1e-3)

        options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        options["suppress_tokens"] = [*range(len(engine.tokenizer), TEXT["vocab_size"])]  # which only pad the logits
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=8, **options)
        tokens, logprobs = zip(*heard[request.id].tokens[0], strict=True)
        assert list(tokens) == expected.sequences[0, -8:].tolist()
        assert logprobs == pytest.approx(
            torch.cat(expected.logits).log_softmax(-1)[range(8), tokens].tolist(), abs=1e-3
        )


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_results_are_bit_identical_whatever_else_happens(family):
    engine = engine_of(family)
    styles = [{}, {"n": 2, "temperature": 1, "seed": 1}, {"use_beam_search": True, "n": 2}]
    requests = [engine.request(key, CHATS[key % 3], max_tokens=20, **styles[key // 2]) for key in range(6)]
    alone = {each.id: engine.simulation().run(each)[each.id] for each in requests}
    crowd = engine.simulation()
    assert crowd.run(*requests) == alone
    again = crowd.run(*(replace(each, id=str(each.id)) for each in requests))
    assert {key: again[str(key)] for key in alone} == alone
    assert crowd.counts["cache_hits"] > 200 and crowd.counts["encoder_runs"] == 4

    longest = max(len(each.prompt_token_ids) for each in requests)
    cramped = engine.simulation({"num_kv_blocks": longest // 16 + 5, "max_num_batched_tokens": 7})
    cramped.add(*requests)
    cramped.advance(12)
    cramped.crash()
    assert cramped.run() == alone
    assert cramped.scheduler.queues.num_preemptions > 0


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8, "pan_and_scan_max_num_crops": 2}),
        ("qwen2_5_vl", {"size": {"shortest_edge": 64, "longest_edge": 64 * 6}}),
    ],
)
def test_the_processors_options_are_followed(family, options):
    options = options | {"pan_and_scan_min_ratio_to_activate": 1.2} if family == "gemma3" else options
    engine = engine_of(family)
    preparer = Preparer(replace(engine.info, mm_processor_kwargs=options), engine.tokenizer, engine.folder, False)
    source = engine.source(CHATS[1])
    ids = preparer.prepare(source, SamplingParams(), 0, "", False).prompt_token_ids
    assert ids == transformers_inputs(engine.folder, source.text, source.images, **options)["input_ids"][0].tolist()
    assert ids != engine.request(0, CHATS[1]).prompt_token_ids


def test_a_folder_may_be_named_from_the_home_folder(monkeypatch):
    engine = engine_of("gemma3")
    monkeypatch.setenv("HOME", engine.folder)
    preparer = Preparer(engine.info, engine.tokenizer, "~", False)
    prepared = preparer.prepare(engine.source(CHATS[0]), SamplingParams(), 0, "", False)
    assert prepared.request.images == engine.request(0, CHATS[0]).images
    assert Reference("~").model.config.model_type == "gemma3"


@pytest.mark.parametrize("family", ["mistral3", "gemma3", "qwen3_vl"])
def test_a_prompt_may_be_text_or_ids_with_markers_or_with_all_image_tokens(family):
    engine = engine_of(family)
    source, expected = engine.source(CHATS[0]), engine.request(0, CHATS[0]).prompt_token_ids

    def ids(prompt, images=source.images):
        given = engine.preparer.from_prompt(prompt | {"multi_modal_data": {"image": images}}, False)
        return engine.preparer.prepare(given, SamplingParams(), 0, "", False).prompt_token_ids

    assert ids({"prompt": source.text}) == ids({"prompt_token_ids": expected}) == expected
    marked = ids({"prompt_token_ids": engine.tokenizer.encode(source.text, add_special_tokens=False)})
    assert engine.tokenizer.decode(marked) == engine.tokenizer.decode(expected)
    with pytest.raises(InvalidRequestError, match="has 2 images and 1 of"):
        ids({"prompt": source.text}, source.images * 2)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_the_reference_scores_image_chats(family):
    engine, params = engine_of(family), SamplingParams(max_tokens=8, ignore_eos=True, logprobs=0)
    content = [{"type": "image", "image": CHATS[0][0]}, {"type": "text", "text": CHATS[0][1]}]
    (expected,) = Reference(engine.folder).chat([{"role": "user", "content": content}], params)
    tokens, logprobs = zip(*engine.simulation().run(engine.request(0, CHATS[0]))[0].tokens[0], strict=True)
    assert list(tokens) == expected.outputs[0].token_ids
    assert sum(logprobs) == pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-3)


def test_an_image_whose_tokens_see_each_other_is_one_run():
    engine = engine_of("gemma4_unified")
    request, token = engine.request(0, CHATS[0]), engine.info.image_token_id
    second_row = image_runs(request, engine.info)[0][1]
    request.prompt_token_ids.insert(second_row, token + 1)
    with pytest.raises(InvalidRequestError, match="no other token may stand among"):
        image_runs(request, engine.info)


def test_without_images_or_their_processor_the_tower_is_not_loaded(tmp_path, caplog):
    whole = engine_of("qwen3_5")
    folder = shutil.copytree(whole.folder, tmp_path / "model", ignore=shutil.ignore_patterns("*processor_config.json"))
    expected = whole.simulation().run(whole.request(0, [STORY]))
    for engine in (Engine("qwen3_5", limit_mm_per_prompt={"image": 0}), Engine(None, str(folder))):
        assert engine.info.weight_bytes < whole.info.weight_bytes
        assert engine.simulation().run(engine.request(0, [STORY])) == expected
        with pytest.raises(InvalidRequestError, match="takes no images"):
            engine.request(0, CHATS[0])
    assert "has no preprocessor_config.json, so it takes no images" in caplog.text
