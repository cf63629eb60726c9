"""The experts that each token took, against transformers' routers."""

import base64
import io
from collections import defaultdict
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from tercet import SamplingParams
from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import RoutedExpertsInfo
from tests.checkpoints import tiny_checkpoint
from tests.core.simulation import Simulation, request
from tests.frontend.http.servers import server_thread
from tests.frontend.scripted import scripted_engine
from tests.helpers import start_watched, workers
from tests.workers.step.overlap import Overlapping
from tests.workers.step.test_runner import Worker, prompts, restore_torch  # noqa: F401

ON = {"enable_return_routed_experts": True, "skip_tokenizer_init": True}
FEW_TOKENS = {"temperature": 2, "seed": 0, "allowed_token_ids": [10, 11], "ignore_eos": True}  # so that drafts hit


@cache
def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def check(folder, token_ids, ours):
    """transformers' experts are given the choices, in no certain order. A layer without any has zeros."""
    model, theirs = reference(folder), np.zeros_like(ours)
    assert ours.shape[:2] == (len(token_ids) - 1, model.config.num_hidden_layers)
    hooks = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            layer = theirs[:, int(name.split(".")[2])]
            hooks.append(module.register_forward_pre_hook(lambda _, given, at=layer: np.copyto(at, given[1], "unsafe")))
    model(torch.tensor([token_ids[:-1]]))
    for hook in hooks:
        hook.remove()
    assert theirs.any()
    np.testing.assert_array_equal(np.sort(ours), np.sort(theirs))


class Listening(Simulation):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.prompt_experts, self.experts = {}, defaultdict(bytes)

    def listen(self):
        for outputs in self.scheduler.queues.outputs.values():
            for prompt in outputs.prompt_experts:
                assert self.prompt_experts.setdefault(prompt.id, prompt.values) is prompt.values
            for key, index, values in zip(outputs.ids, outputs.indexes, outputs.routed_experts, strict=True):
                assert key in self.prompt_experts
                self.experts[key, index] += values
        super().listen()

    def check(self, folder, asked):
        info = self.info.routed_experts
        for each in asked:
            assert not self.heard[each.id].error
            for index in range(each.params.n):
                tokens = each.prompt_token_ids + [token for token, _ in self.heard[each.id].tokens.get(index, ())]
                values = np.frombuffer(self.prompt_experts[each.id] + self.experts[each.id, index], info.dtype)
                check(folder, tokens, values.reshape(-1, info.num_layers, info.per_token))


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_moe", "qwen3_5_moe"])
def test_chunks_hits_forks_beams_drafts_preemption_and_a_crash(family):
    """These have a layer without experts, a window beside narrower KV, and recurrent states."""
    folder, drafts = tiny_checkpoint(family), {"num_speculative_tokens": 3}
    worker = Worker(family, num_kv_blocks=11, max_num_batched_tokens=24, max_num_seqs=8, **ON | drafts)
    simulation = Listening(worker.info, worker, **drafts)
    shared, other = prompts([50, 21])
    first = [request(0, shared, max_tokens=30, **FEW_TOKENS)]
    output = [token for token, _ in simulation.run(*first)[0].tokens[0]]
    later = [
        request(1, shared + output + other[:3], max_tokens=2, **FEW_TOKENS),
        request(2, other, max_tokens=36, n=3, **FEW_TOKENS),
        request(3, shared[:33], max_tokens=4, n=2, use_beam_search=True, ignore_eos=True),
        request(4, other[:1], max_tokens=50, **FEW_TOKENS),
        request(5, shared[:20], max_tokens=0, prompt_logprobs=0),
    ]
    simulation.add(*later)
    while not simulation.scheduler.queues.num_preemptions:
        assert not simulation.is_idle
        simulation.advance()
    simulation.plan()
    simulation.crash()
    simulation.run()
    assert simulation.cached[1] > len(shared) - 16
    assert 0 < simulation.counts["accepted_draft_tokens"] < simulation.counts["draft_tokens"]
    simulation.check(folder, first + later)


class ListeningAhead(Listening, Overlapping):
    pass


def test_steps_that_are_placed_on_the_device_before_the_drafts_are_settled():
    folder = tiny_checkpoint("deepseek_v3")
    drafts = {"speculative_config": {"model": tiny_checkpoint("mixtral")}, "num_speculative_tokens": 3}
    worker = Worker(folder=folder, num_kv_blocks=16, **ON | drafts)
    simulation = ListeningAhead(worker.info, worker, **drafts)
    simulation.run(asked := request(0, prompts([20])[0], max_tokens=40, n=2, **FEW_TOKENS))
    assert simulation.tally["shifted"] > 3
    assert 0 < simulation.counts["accepted_draft_tokens"] < simulation.counts["draft_tokens"]
    simulation.check(folder, [asked])


def test_more_than_256_experts_take_two_bytes():
    folder = tiny_checkpoint("mixtral", num_local_experts=300, num_hidden_layers=1, intermediate_size=8)
    worker = Worker(folder=folder, num_kv_blocks=8, **ON)
    simulation = Listening(worker.info, worker)
    simulation.run(asked := request(0, prompts([40])[0], max_tokens=2, temperature=0, ignore_eos=True))
    assert np.frombuffer(simulation.prompt_experts[0], "<u2").max() > 255
    simulation.check(folder, [asked])


def test_what_cannot_report_them_is_refused():
    with pytest.raises(ValueError, match="needs pipeline_parallel_size 1"):
        EngineConfig(model="", pipeline_parallel_size=2, **ON)
    with pytest.raises(ValueError, match="models that generate with experts"):
        Worker("llama", **ON)
    with pytest.raises(ValueError, match="Set max_model_len to 24 or less"):
        Worker("mixtral", hf_overrides={"sliding_window": 24}, **ON)


def test_workers_with_whole_experts_report_them_across_a_kill_and_a_stop_string():
    folder, (prompt,) = tiny_checkpoint("deepseek_v3"), prompts([20])
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_return_routed_experts": True}
    llm, core = start_watched(folder, **options)
    with llm:
        stream = llm.stream(prompt, SamplingParams(temperature=0, max_tokens=120, ignore_eos=True))
        deltas = [next(stream).outputs[0]]
        workers(core)[1].kill()
        deltas += [delta.outputs[0] for delta in stream]
        tokens = [token for delta in deltas for token in delta.token_ids]
        assert llm.stats().worker_restarts == 1 and all(delta.routed_experts is None for delta in deltas[:-1])
        check(folder, prompt + tokens, deltas[-1].routed_experts)
        with torch.no_grad():
            assert reference(folder)(torch.tensor([prompt + tokens])).logits[0, 19:-1].argmax(1).tolist() == tokens

        stop = next(delta.text for delta in deltas[3:] if delta.text.strip())
        (stopped,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=120, stop=stop))[0].outputs
    assert stopped.stop_reason == stop
    check(folder, prompt + stopped.token_ids, stopped.routed_experts)


def test_a_choice_has_them_as_npy_in_base64():
    engine, core = scripted_engine(
        routed_experts=RoutedExpertsInfo(num_layers=1, layers=[0], per_token=2, dtype="uint8")
    )

    def answer(request):
        core.open[request.id].on_prompt_experts(bytes([1, 2]))
        core.open[request.id].on_routed_experts(0, bytes([3, 4]))
        core.emit([9], request=request.id)
        core.end(request=request.id)
        core.finish(request=request.id)

    core.on_submit = answer
    with server_thread(engine) as server:
        body = {"prompt": [7, 8], "max_tokens": 1}
        replies = [server.ok("/v1/completions", **body), server.events("/v1/completions", **body)[-1]]
    for reply in replies:
        array = np.load(io.BytesIO(base64.b64decode(reply["choices"][0]["routed_experts"])))
        assert array.tolist() == [[[1, 2]], [[3, 4]]]
