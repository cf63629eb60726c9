"""The routes for trainers: on one real engine, and on a table of scripted ones."""

import json
import math
from concurrent.futures import Future, ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

from tercet.core.config import EngineConfig
from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.route_table import ROUTES
from tests.checkpoints import VOCAB, tiny_checkpoint
from tests.frontend.http.servers import server_thread
from tests.frontend.http.test_several_models import shelf  # noqa: F401
from tests.frontend.scripted import ScriptedCore, scripted_engine
from tests.frontend.training.sender import Sender, build_stand_in
from tests.helpers import wait_until

GENERATE = "/inference/v1/generate"
ON = {"enable_training_routes": True, "weight_transfer_config": {"backend": "nccl"}}
PROMPT = [5, 6, 7]
SETTINGS = {"n": 2, "temperature": 0.7, "top_k": 3, "max_tokens": 4, "ignore_eos": True, "logprobs": 1, "seed": 0}


@pytest.fixture(scope="module")
def trained():
    config = EngineConfig(model=tiny_checkpoint("llama"), logprobs_mode="processed_logprobs", enable_lora=True)
    with server_thread(
        Engine.start(config), return_sampling_mask=True, allow_runtime_lora_updating=True, **ON
    ) as caller:
        caller.model = transformers.AutoModelForCausalLM.from_pretrained(config.model, dtype="float32")
        yield caller


@torch.no_grad()
def check_samples(caller, version):
    """That they come from `caller.model`, as a trainer would compute it."""
    reply = caller.ok(GENERATE, token_ids=PROMPT, features=None, sampling_params=SETTINGS | {"output_kind": 2})
    assert [choice["index"] for choice in reply["choices"]] == [0, 1]
    for choice in reply["choices"]:
        ids = choice["token_ids"]
        logits = caller.model(torch.tensor([PROMPT + ids[:-1]])).logits[0, len(PROMPT) - 1 :] / 0.7
        logits[:, VOCAB:] = -math.inf  # the output layer's padding is never drawn
        best = logits.topk(3)
        expected = torch.full_like(logits, -math.inf).scatter(1, best.indices, best.values).log_softmax(-1)
        entries = choice["logprobs"]["content"]
        assert [entry["token_id"] for entry in entries] == ids
        assert [entry["logprob"] for entry in entries] == pytest.approx(expected[range(4), ids].tolist(), abs=1e-4)
        assert [[top["token_id"] for top in entry["top_logprobs"]] for entry in entries] == best.indices[:, :1].tolist()
        assert choice["sampling_mask"] == best.indices.sort().values.tolist()
        assert choice["weight_versions"] == [{"version": version, "start": 0, "end": 4}]


def test_weights_come_by_nccl_whole_or_not_at_all(trained, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("nccl")
    monkeypatch.setenv("TERCET_NCCL_LIBRARY", build_stand_in(folder))
    check_samples(trained, "0")
    assert "/init_weight_transfer_engine first" in trained.refusal("/start_weight_update", 409)
    assert trained.get("/get_world_size").json() == {"world_size": 1}
    sender = Sender(trained, folder, buffer_bytes=1000)
    assert "/start_weight_update first" in trained.refusal("/finish_weight_update", 409)

    weights = {name: each.data for name, each in trained.model.named_parameters() if "layers.0." in name}
    for version, is_repeat in [("first", False), ("second", True)]:
        for tensor in weights.values():
            tensor.mul_(1.5)
        assert trained.post("/start_weight_update").status_code == 200
        assert sender.send(weights, is_repeat).status_code == 200
        trained.ok("/finish_weight_update", weight_version=version)
        check_samples(trained, version)

    other = {name: tensor + 1 for name, tensor in weights.items()}
    for fault, spoil in [
        ("nowhere", lambda: sender.send({"nowhere.weight": torch.ones(3)})),
        ("given twice", lambda: sender.send(other)),
        ("equally long", lambda: trained.post("/update_weights", json={"update_info": {"names": ["a"]}})),
        ("remote process exited", lambda: sender.send({"model.norm.weight": torch.ones(999)}, dies_after=1)),
    ]:
        trained.ok("/start_weight_update")
        assert sender.send(other).status_code == 200
        spoil()
        reply = trained.post("/finish_weight_update")
        assert reply.status_code in (400, 424) and fault in reply.text
        check_samples(trained, "second")
    assert trained.get("/weight_info").json() == {"weight_version": "second"}
    trained.refusal("/start_weight_update", 409)


def test_pausing_and_sleeping(trained):
    def state():
        return trained.get("/is_paused").json()["is_paused"], trained.get("/is_sleeping").json()["is_sleeping"]

    assert trained.post("/pause?mode=keep&clear_cache=False").json() == {"status": "paused"}
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(trained.ok, GENERATE, token_ids=PROMPT, sampling_params=SETTINGS)
        trained.until(waiting=1)
        assert state() == (True, False)
        assert trained.post("/resume").json() == {"status": "resumed"}
        before = waiting.result()["choices"]
    assert trained.post("/sleep?level=2").status_code == 200
    assert trained.post("/wake_up?tags=weights").status_code == 200
    assert state() == (True, True)
    assert trained.get("/health").status_code == 200
    assert trained.post("/wake_up?tags=weights&tags=kv_cache").status_code == 200
    assert state() == (False, False)
    for path in ("/reset_prefix_cache?reset_running_requests=true", "/reset_encoder_cache"):
        assert trained.post(path).json() == {"success": True}
    assert trained.ok(GENERATE, token_ids=PROMPT, sampling_params=SETTINGS)["choices"] == before

    for path, cause in [("/sleep?level=3", "level"), ("/pause?mod=keep", "mod"), ("/wake_up?tags=all", "tags")]:
        assert cause in trained.refusal(path)
    assert trained.post("/sleep", json=[]).status_code == 400
    trained.refusal("/sleep?model=other", 404)
    assert state() == (False, False)


def test_an_adapter_is_added_during_a_pause_as_trls_asynchronous_trainer_does(trained, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint("llama"))
    peft.get_peft_model(base, peft.LoraConfig()).save_pretrained(tmp_path)
    trained.ok("/pause", mode="keep")
    trained.ok("/v1/load_lora_adapter", lora_name="policy", lora_path=str(tmp_path))
    trained.ok("/resume")
    assert trained.ok(GENERATE, model="policy", token_ids=PROMPT, sampling_params=SETTINGS)["model"] == "policy"


def test_server_info_has_what_trl_reads(trained):
    config = trained.get("/server_info?config_format=json").json()["vllm_config"]
    expected = {"logprobs_mode": "processed_logprobs", "quantization": None, "return_sampling_mask": True}
    assert config["model_config"].items() >= (expected | {"dtype": "torch.float32"}).items()
    assert config["lora_config"] == {"max_loras": 8, "max_lora_rank": 4096}
    assert config["parallel_config"] == {"data_parallel_size": 1}
    assert config["weight_transfer_config"] == {"backend": "nccl"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [10**6]}, "ids run from"),
        ({"stream": True}, "stream"),
        ({"output_mode": "text"}, "output_mode"),
        ({"features": {"kwargs_data": {"image": ["/etc/hostname"]}}}, "no images"),
        ({"sampling_params": {"top_k": 3, "temprature": 1}}, "sampling_params.temperature"),
        ({"sampling_params": {"top_p": 0.5}}, "with a top_k"),
        ({"sampling_params": {"top_k": 3, "temperature": 0}}, "temperature above 0"),
        ({"sampling_params": {"top_k": 50}}, "max_logprobs 66"),
    ],
)
def test_a_bad_request_for_token_ids_is_refused(trained, fields, cause):
    assert cause in trained.refusal(GENERATE, **{"token_ids": PROMPT, "sampling_params": SETTINGS} | fields)


def test_the_routes_need_their_flag_and_the_key():
    routes = [route for route in ROUTES if route.is_for_trainers]
    with server_thread(scripted_engine()[0]) as caller:
        assert {caller.request(route.method, route.path).status_code for route in routes} == {404}
    with server_thread(scripted_engine()[0], enable_training_routes=True, api_key=["hidden"]) as caller:
        assert {caller.request(route.method, route.path).status_code for route in routes} == {401}
        caller.headers["Authorization"] = "Bearer hidden"
        assert "--weight-transfer-config" in caller.refusal("/start_weight_update", 404)
        assert "hidden" not in json.dumps(caller.get("/server_info").json()["vllm_config"])


def test_of_several_models_a_trainers_one_stays_and_never_returns_with_old_weights(shelf, monkeypatch):  # noqa: F811
    done = Future()
    done.set_result(None)
    monkeypatch.setattr(ScriptedCore, "control", lambda core, action: done)
    with shelf.server("a", "b", max_loaded=1, **ON) as caller:
        assert "Several models" in caller.refusal("/sleep")
        assert caller.get("/is_sleeping?model=a").json() == {"is_sleeping": False}
        caller.ok("/reset_prefix_cache?model=a")
        assert not shelf.loads

        caller.ok("/sleep?model=a")
        assert [caller.get(f"/is_sleeping?model={name}").json()["is_sleeping"] for name in "ab"] == [True, False]
        assert "no room" in caller.refusal("/v1/completions", 503, model="b", prompt="x")
        caller.ok("/wake_up", model="a")

        entry = shelf.models.find("a")
        engine = entry.model.engine
        engine.load_saved_weights(engine.save_weights({"w": torch.ones(1)})).result()
        assert "no room" in caller.refusal("/v1/completions", 503, model="b", prompt="x")
        assert "would undo" in caller.refusal("/api/generate", 409, model="a", keep_alive=0)
        monkeypatch.setattr(Engine, "error", property(lambda each: RuntimeError("Died.") if each is engine else None))
        wait_until(lambda: entry.model is None)
        caller.ok("/api/generate", model="a", keep_alive=0)
        assert "updated weights are lost" in caller.refusal("/v1/completions", 503, model="a", prompt="x")
        caller.ok("/models/unload", model="a")
        caller.ok("/v1/completions", model="a", prompt="x")
