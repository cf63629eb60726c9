"""Workers that die, crash or hang under real requests."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tercet import EngineError, GenerationError, SamplingParams
from tests.checkpoints import tiny_checkpoint
from tests.helpers import start_watched, wait_until, workers

LENGTH = {"max_tokens": 30, "min_tokens": 30, "logprobs": 1}
STYLES = [
    {"temperature": 0, "prompt_logprobs": 1},
    {"temperature": 1, "seed": 1, "n": 2, "repetition_penalty": 1.3},
    {"temperature": 1, "seed": 2, "mirostat_mode": 2, "mirostat_tau": 3},
    {"use_beam_search": True, "best_of": 3},
    {"temperature": 1, "seed": 3},
]
CONSTRAINT = {"regex": "([a-m][n-z][0-9]){40}"}


def once_at(position, marker, action):
    """A processor that changes no logit, and acts the first time that any worker reaches `position`."""

    def processor(output_ids, logits):
        if len(output_ids) == position and not marker.exists():
            marker.touch()
            action()
        return logits

    return processor


def slow_until(marker):
    """A processor that changes no logit, and draws out every step until `marker` exists."""
    return lambda _, logits: (marker.exists() or time.sleep(1), logits)[1]


def outcome(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]


@pytest.mark.parametrize(
    ("family", "action"),
    [
        ("llama", lambda: time.sleep(1000)),
        pytest.param("bart", lambda: os.kill(os.getpid(), signal.SIGKILL), marks=pytest.mark.fresh),
        ("idefics3", lambda: os.kill(os.getpid(), signal.SIGSTOP)),
    ],
    ids=["llama-hung", "bart-killed", "idefics3-stopped"],
)
def test_requests_end_with_the_very_tokens_that_they_would_have_had(tmp_path, family, action):
    prompts = [f"Request number {number}, which is long enough to fill a block" for number in range(len(STYLES) + 1)]
    if family == "idefics3":
        image = {"image": Image.new("RGB", (40, 30), "red")}
        prompts = [{"prompt": f"<image>{text}", "multi_modal_data": image} for text in prompts]
    params = [SamplingParams(**LENGTH, **style) for style in STYLES]
    # The others do not wait for a constraint to compile, so they are slowed down until it has.
    notice = once_at(0, tmp_path / "compiled", lambda: None)
    params[-1] = SamplingParams(**LENGTH, **STYLES[-1], structured_outputs=CONSTRAINT, logits_processors=[notice])
    processors = [slow_until(tmp_path / "compiled"), once_at(12, tmp_path / "done", action)]
    trigger = SamplingParams(**LENGTH, temperature=0, logits_processors=processors)
    llm, _ = start_watched(tiny_checkpoint(family), worker_timeout=2.0)
    with llm, ThreadPoolExecutor() as pool:
        disturbed = pool.submit(llm.generate, prompts, [*params, trigger])
        stats = wait_until(lambda: (stats := llm.stats()).state == "recovering" and stats)
        assert (stats.paused, stats.used_blocks) == (len(prompts), 0)
        assert outcome(disturbed.result()) == outcome(llm.generate(prompts, [*params, trigger]))
        assert (llm.stats().state, llm.stats().worker_restarts) == ("ready", 1)


def test_requests_that_crash_workers_fail_alone_and_hopeless_restarts_end(tmp_path):
    model = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")
    llm, core = start_watched(model, max_worker_restarts=1, worker_timeout=2.0, skip_tokenizer_init=True)
    greedy = SamplingParams(temperature=0, max_tokens=400, ignore_eos=True)
    with llm, ThreadPoolExecutor() as pool:
        slow = SamplingParams(max_tokens=6, ignore_eos=True, logits_processors=[lambda _, x: (time.sleep(0.5), x)[1]])
        llm.generate([[5]], slow)  # busy for longer than the timeout, but moving
        assert llm.stats().worker_restarts == 0

        expected = llm.generate([[5, 6]], greedy)[0].outputs[0].token_ids
        stream = llm.stream([5, 6], greedy)
        tokens = list(next(stream).outputs[0].token_ids)
        poison = pool.submit(llm.generate, [[7]], SamplingParams(logits_processors=[lambda _, x: os._exit(3)]))
        assert tokens + [token for delta in stream for token in delta.outputs[0].token_ids] == expected
        with pytest.raises(GenerationError, match="crashed the worker"):
            poison.result()

        assert llm.stats().worker_restarts == 3  # over the limit, but each new worker could run a step

        (model / "config.json").unlink()
        workers(core)[0].kill()
        with pytest.raises(EngineError, match=r"config\.json.*1 restarts in a row"):
            llm.generate([[5]], greedy)
