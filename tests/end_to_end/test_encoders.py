"""Encoder-decoder and image models, through the real processes."""

import io
import itertools
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image, ImageDraw, ImageFont

from tercet import LLM, InvalidRequestError, SamplingParams, document_blocks
from tercet.core.config import EngineConfig
from tercet.frontend.tools.verify.run import COORDINATE, TIE, TOLERANCE, verify
from tercet.testing import Reference, check_logprobs_close, check_outputs_equal
from tests.checkpoints import BOS, CORPUS, EOS, tiny_checkpoint
from tests.helpers import wait_until

FLAN = "google/flan-t5-small"
SOURCES = ["Hello", "Translate to German: The house is wonderful.", "Summarize: " + CORPUS[:200]]
GREEDY = SamplingParams(temperature=0, max_tokens=16, logprobs=5, prompt_logprobs=1)
BEAMS = replace(GREEDY, use_beam_search=True, best_of=4, n=2, length_penalty=2.0)
NEMOTRON_PROMPT = "</s><s><predict_bbox><predict_classes><output_markdown>"


def picture(seed, width=70, height=50):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def with_image(image, text=""):
    return {"prompt": text, "multi_modal_data": {"image": image}}


def asking(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


def check_equal(expected, actual):
    check_outputs_equal(expected, actual, tolerance=TOLERANCE, tie=TIE)


def check_against_transformers(llm, model, prompts):
    """Greedy and beam requests run together."""
    reference = Reference(model)
    actual = llm.generate(prompts * 2, [GREEDY] * len(prompts) + [BEAMS] * len(prompts))
    check_equal(reference.generate(prompts, GREEDY) + reference.generate(prompts, BEAMS), actual)


def served(model):
    try:
        huggingface_hub.hf_hub_download(model, "config.json")
    except OSError as error:
        pytest.skip(f"The hub refuses {model}: {type(error).__name__}")
    return model


@pytest.fixture(scope="module")
def flan():
    with LLM(FLAN, device="cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def trocr():
    with LLM(tiny_checkpoint("trocr"), device="cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def idefics3():
    with LLM(tiny_checkpoint("idefics3"), device="cpu", max_num_batched_tokens=13) as llm:  # chunks end inside tiles
        yield llm


@pytest.mark.slow
def test_flan_t5_equals_transformers(flan):
    check_against_transformers(flan, FLAN, SOURCES)


@pytest.mark.parametrize("family", ["t5", "mt5", "mbart"])
def test_tiny_text_models_equal_transformers(family):
    model = tiny_checkpoint(family)
    with LLM(model, device="cpu", max_num_batched_tokens=32, num_kv_blocks=24) as llm:
        check_against_transformers(llm, model, [*SOURCES, {"encoder_prompt": "Hello", "decoder_prompt": "a cat"}])
        assert llm.stats().total.preemptions > 0


def test_barts_generation_defaults_hold_unless_a_request_sets_its_own(tmp_path):
    model = shutil.copytree(tiny_checkpoint("bart"), tmp_path / "bart")
    defaults = {"decoder_start_token_id": EOS, "eos_token_id": EOS, "pad_token_id": 1, "forced_bos_token_id": BOS}
    defaults |= {"forced_eos_token_id": EOS, "no_repeat_ngram_size": 2, "min_length": 8, "max_length": 20}
    defaults |= {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    reference = Reference(str(model))
    with LLM(model, device="cpu") as llm:
        for params in (SamplingParams(logprobs=2), replace(GREEDY, use_beam_search=False, no_repeat_ngram_size=0)):
            results = llm.generate(SOURCES, params)
            check_equal(reference.generate(SOURCES, params), results)
            assert all((r.outputs[0].token_ids[0], r.outputs[0].token_ids[-1]) == (BOS, EOS) for r in results)


def test_marians_beams_are_renormalised_after_its_bans_and_its_stop_strings_hold(tmp_path):
    model = shutil.copytree(tiny_checkpoint("marian"), tmp_path / "marian")
    defaults = {"decoder_start_token_id": 1, "eos_token_id": EOS, "pad_token_id": 1, "num_beams": 3, "max_length": 12}
    defaults |= {"renormalize_logits": True, "bad_words_ids": [[token] for token in range(100, 300)]}
    defaults |= {"begin_suppress_tokens": [*range(5, 380, 2)], "sequence_bias": [[[50], 1.5]]}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    expected = Reference(str(model)).generate(SOURCES, SamplingParams())
    stop = expected[0].outputs[0].text[2:]
    (model / "generation_config.json").write_text(json.dumps(defaults | {"stop_strings": [stop]}))
    with LLM(model, device="cpu") as llm:
        whole = llm.generate(SOURCES, SamplingParams(detokenize=False))
        plain = llm.generate(SOURCES[0], SamplingParams(renormalize_logits=False))[0].outputs[0]
        stopped = llm.generate(SOURCES[0], SamplingParams())[0].outputs[0]
    for ours, theirs in ((a.outputs[0], b.outputs[0]) for a, b in zip(whole, expected, strict=True)):
        assert ours.token_ids == theirs.token_ids and ours.score == pytest.approx(theirs.score, abs=1e-4)
    assert plain.score < whole[0].outputs[0].score - 0.05
    assert stop and stop not in stopped.text


def test_requests_join_a_running_one_and_each_leaves_at_its_own_step(flan, tmp_path):
    gate = tmp_path / "open"

    def pause_at_two(output_ids, logits):
        while len(output_ids) == 2 and not gate.exists():
            time.sleep(0.005)
        return logits

    prompts = [f"Translate to German: {text}" for text in (CORPUS[:100], CORPUS[:60], "The house is wonderful.")]
    settings = [SamplingParams(max_tokens=limit) for limit in (20, 5, 20)]
    solo = [flan.generate(prompt, params)[0].outputs[0] for prompt, params in zip(prompts, settings, strict=True)]
    assert [output.finish_reason for output in solo] == ["length", "length", "stop"]

    running = []
    cancel = flan.subscribe(lambda stats: running.append(stats.running))
    generated = flan.stats().total.generated_tokens
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(flan.generate, prompts[0], replace(settings[0], logits_processors=[pause_at_two]))
        try:
            wait_until(lambda: flan.stats().total.generated_tokens == generated + 2)
            others = threads.submit(flan.generate, prompts[1:], settings[1:])
            wait_until(lambda: (stats := flan.stats()).running + stats.waiting == 3)
        finally:
            gate.touch()
    wait_until(lambda: running[-1] == 0)
    cancel()
    assert [result.outputs[0] for result in first.result() + others.result()] == solo
    assert [count for count, _ in itertools.groupby(running)][-5:] == [1, 3, 2, 1, 0]


def test_a_long_source_is_refused_or_cut_with_its_eos_kept(flan):
    with pytest.raises(InvalidRequestError, match="truncate_prompt_tokens"):
        flan.generate(CORPUS * 200)
    [cut] = flan.generate(CORPUS * 200, SamplingParams(truncate_prompt_tokens=40, max_tokens=2))
    assert cut.encoder_prompt_token_ids == flan.get_tokenizer().encode(CORPUS, truncation=True, max_length=40)


def test_beams_share_the_encoders_blocks_and_leave_a_greedy_neighbour_alone(flan):
    short = SamplingParams(max_tokens=6, min_tokens=6)
    wide = replace(short, use_beam_search=True, best_of=5)
    solo = [flan.generate(CORPUS, params)[0].outputs for params in (short, wide)]
    used = []
    cancel = flan.subscribe(lambda stats: used.append(stats.used_blocks))
    results = flan.generate([CORPUS] * 2, [short, wide])
    cancel()
    assert [result.outputs for result in results] == solo
    cross = -(-len(results[0].encoder_prompt_token_ids) // 16)
    assert cross < max(used) <= cross + 6  # and one block for each sequence


def test_trocr_equals_transformers(trocr):
    prompts = [with_image(picture(1)), with_image(picture(2, 9, 200), "a cat")]
    check_against_transformers(trocr, tiny_checkpoint("trocr"), prompts)


def test_donut_equals_transformers():
    with LLM(model := tiny_checkpoint("donut"), device="cpu") as llm:
        check_against_transformers(llm, model, [with_image(picture(1)), with_image(picture(2, 40, 90), "<s>a cat")])


def test_ten_requests_with_one_image_run_the_encoder_once(trocr, tmp_path):
    picture(3).save(path := tmp_path / "page.png")
    before = trocr.stats().total.encoder_runs
    results = trocr.generate([with_image(image) for image in [picture(3)] * 8 + [path, path.read_bytes()]], GREEDY)
    assert trocr.stats().total.encoder_runs == before + 1
    assert all(result.outputs == results[0].outputs for result in results)
    assert trocr.chat(asking(picture(3)), GREEDY)[0].outputs == results[0].outputs


def test_a_broken_image_fails_only_its_own_call(trocr):
    picture(4).save(buffer := io.BytesIO(), "PNG")
    with pytest.raises(InvalidRequestError, match=r"Prompt 1: The image cannot be read: .*truncated"):
        trocr.generate([with_image(picture(4)), with_image(buffer.getvalue()[:-500])])
    with pytest.raises(InvalidRequestError, match="exactly one image"):
        trocr.generate("No image")
    sizes = [(1, 1), (40, 1), (40, 3), (5, 5)]
    assert len(trocr.generate([with_image(picture(4, *size)) for size in sizes], GREEDY)) == 4


def test_image_chats_equal_transformers(idefics3):
    chats = [asking(picture(1), "What is this?"), asking("Is", picture(2, 20, 90), "like", picture(3)), asking("Hello")]
    reference = Reference(tiny_checkpoint("idefics3"))
    for params in (GREEDY, BEAMS):
        results = idefics3.chat(chats, params)
        check_equal(reference.chat(chats, params), results)
        assert [result.prompt_token_ids.count(BOS) for result in results] == [1, 1, 1]


def test_the_cache_tells_images_apart_and_reaches_across_them(idefics3):
    stripes = picture(5, 20, 80).tobytes()
    images = [Image.new("RGB", (50, 50), colour) for colour in ("red", "blue")]
    images += [Image.frombytes("RGB", size, stripes) for size in ((20, 80), (80, 20))]
    chats = [asking(CORPUS[:60], image, CORPUS[60:120]) for image in images]
    params = replace(GREEDY, prompt_logprobs=None)
    cold = [idefics3.chat(chat, params, cache_salt=str(index))[0] for index, chat in enumerate(chats)]
    assert len({result.outputs[0].cumulative_logprob for result in cold}) == 4
    for _ in range(2):
        runs = idefics3.stats().total.encoder_runs
        warm = [idefics3.chat(chat, params)[0] for chat in chats]
        assert [result.outputs for result in warm] == [result.outputs for result in cold]
    assert all(result.num_cached_tokens >= len(result.prompt_token_ids) - 16 for result in warm)
    assert idefics3.stats().total.encoder_runs == runs


def test_nemotron_parse_takes_its_prompt_in_every_form_over_a_small_budget():
    page = picture(6, 300, 400)
    with LLM(tiny_checkpoint("nemotron_parse"), device="cpu", max_num_batched_tokens=4) as llm:
        results = llm.generate([with_image(page), with_image(page, NEMOTRON_PROMPT)], GREEDY)
        results += llm.chat([asking(page), asking(NEMOTRON_PROMPT, page)], GREEDY)
        assert llm.stats().total.encoder_runs == 1
    assert [result.prompt_token_ids for result in results] == [[2, 0, 50004, 50008, 50001]] * 4
    assert all(result.outputs == results[0].outputs for result in results)
    assert (results[0].image_size, results[0].model_image_size) == ((300, 400), (112, 128))


def test_verify_passes_a_right_model_and_fails_a_wrong_one(flan, monkeypatch, capsys):
    config = EngineConfig(model=tiny_checkpoint("flan-t5"), device="cpu")
    assert verify(config)
    assert "agrees with transformers in 3 of 3 cases" in capsys.readouterr().out
    monkeypatch.setattr("tercet.frontend.engine.handle.Engine.start", lambda config: flan._engine)
    monkeypatch.setattr(flan._engine, "close", lambda: None)
    assert not verify(config, ["[/bold] Hello"])
    assert "DIFFERENT" in capsys.readouterr().out


def test_verify_knows_that_bfloat16_rounds_on_a_cpu_too(capsys):
    assert verify(EngineConfig(model=tiny_checkpoint("llama"), device="cpu", dtype="bfloat16"))
    assert "in bfloat16 agrees with transformers" in capsys.readouterr().out


def test_real_mt0():
    with LLM(served("bigscience/mt0-small"), dtype="float32") as llm:
        whole, cut = llm.generate(["Test"] * 2, [SamplingParams(max_tokens=limit) for limit in (10, 5)])
    assert whole.encoder_prompt_token_ids == [4268, 1]
    output = whole.outputs[0]
    assert (output.text, len(output.token_ids), output.token_ids[0]) == ("a few weeks", 7, 259)
    assert (cut.outputs[0].text, cut.outputs[0].finish_reason) == ("a few ", "length")


def test_real_nemotron_parse():
    model = served("nvidia/NVIDIA-Nemotron-Parse-v1.1")
    page = Image.new("RGB", (1648, 2048), "white")  # the canvas's size: its remote processor may pad with black
    draw = ImageDraw.Draw(page)
    draw.text((150, 150), "Annual report", "black", ImageFont.load_default(72))
    for line in range(6):
        draw.text((150, 320 + 50 * line), CORPUS[60 * line : 60 * line + 60], "black", ImageFont.load_default(36))
    params = SamplingParams(temperature=0, max_tokens=100, logprobs=5)
    with LLM(model, dtype="bfloat16") as llm:
        results = llm.generate([with_image(page, NEMOTRON_PROMPT)] * 10, params)
    reference = Reference(model, dtype="bfloat16", trust_remote_code=True)
    check_logprobs_close(reference.generate(with_image(page, NEMOTRON_PROMPT), params) * 10, results, exempt=COORDINATE)
    assert "Annual report" in document_blocks(results[0])[0].text
