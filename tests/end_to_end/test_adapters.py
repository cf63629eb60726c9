"""Adapters through every entry point, on one engine with more adapters than its workers hold."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercet import LLM, Client, InvalidRequestError, SamplingParams
from tercet.core.config import EngineConfig
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.batch.options import BatchConfig, BatchError
from tercet.frontend.batch.run import run_batch
from tercet.frontend.engine.handle import Engine
from tercet.lora.request import LoRARequest
from tercet.testing import Reference, check_outputs_equal
from tests.adapters import assert_greedy_as_peft, save_adapter, with_adapter
from tests.checkpoints import tiny_checkpoint
from tests.frontend.command_line import read_records, write_lines
from tests.frontend.http.servers import server_thread, user
from tests.helpers import cores, wait_until, workers

PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs far away from all of them."
SETTINGS = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
GREEDY = SamplingParams(**SETTINGS, logprobs=0)


@pytest.fixture(scope="module")
def paths():
    return [save_adapter(tiny_checkpoint("llama"), seed, r=rank, lora_alpha=16) for seed, rank in enumerate([4, 8, 20])]


@pytest.fixture(scope="module")
def config(paths, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    shutil.copytree(paths[0], folder / "sql")
    modules = [f"sql={folder}/sql", f'{{"name": "chat", "path": "{paths[1]}", "base_model_name": null}}']
    return EngineConfig(model=tiny_checkpoint("llama"), lora_modules=modules, max_loras=2, zmq=f"ipc://{folder}/s")


@pytest.fixture(scope="module")
def server(config):
    before, engine = set(cores()), Engine.start(config)
    with server_thread(engine, served_model_name=["base"], allow_runtime_lora_updating=True) as caller:
        caller.llm, (caller.core,) = LLM._over(engine), set(cores()) - before
        yield caller


def text_of(server, adapter):
    return server.llm.generate(PROMPT, GREEDY, lora_request=adapter)[0].outputs[0].text


def completed(server, model):
    reply = server.ok("/v1/completions", model=model, prompt=PROMPT, **SETTINGS)
    assert reply["model"] == model
    return reply["choices"][0]["text"]


def test_each_prompt_gets_its_own_adapter_as_in_peft(server, paths):
    asked = ["sql", LoRARequest("chat"), None, LoRARequest("sql", 1, paths[2])]
    results = server.llm.generate([PROMPT] * 4, GREEDY, lora_request=asked)
    for result, path in zip(results, [*paths[:2], None, paths[2]], strict=True):
        tokens, entries = result.outputs[0].token_ids, result.outputs[0].logprobs
        logprobs = [entry[token].logprob for token, entry in zip(tokens, entries, strict=True)]
        assert_greedy_as_peft(with_adapter(tiny_checkpoint("llama"), path), result.prompt_token_ids, tokens, logprobs)
    assert len({result.outputs[0].text for result in results}) == 4


def test_bad_requests(server, tiny_llm, tmp_path):
    for asked, message in [
        ("other", "no adapter 'other'"),
        (["sql"] * 2, "1 prompts but 2 entries"),
        (7, "must be a LoRARequest"),
        (LoRARequest("a", 1, tmp_path), "has no adapter_config.json"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            text_of(server, asked)
    with pytest.raises(InvalidRequestError, match="Start it with enable_lora"):
        tiny_llm.generate(PROMPT, lora_request="sql")
    assert "/v1/models" in server.refusal("/v1/completions", 404, model="other", prompt=PROMPT)


def test_every_dialect_names_an_adapter(server):
    cards = {card.id: card.parent for card in server.sdk().models.list()}
    assert cards == {"base": None, "sql": "base", "chat": "base"}
    assert [completed(server, model) for model in ("base", "sql")] == [text_of(server, a) for a in (None, "sql")]
    parameters = {"adapter_id": "sql", "max_new_tokens": 8}
    generated = server.ok("/generate", inputs=PROMPT, parameters=parameters)["generated_text"]
    assert generated == text_of(server, "sql")
    expected = server.llm.chat([user("Hi")], GREEDY, lora_request="chat")[0].outputs[0].text
    assert expected != server.llm.chat([user("Hi")], GREEDY)[0].outputs[0].text
    chat, message = (
        server.ok(path, model="chat", messages=[user("Hi")], **SETTINGS)
        for path in ("/v1/chat/completions", "/v1/messages")
    )
    response = server.ok("/v1/responses", model="chat", input="Hi", **SETTINGS)
    texts = chat["choices"][0]["message"]["content"], message["content"][0]["text"]
    assert {*texts, response["output"][0]["content"][0]["text"]} == {expected}
    assert chat["model"] == message["model"] == response["model"] == "chat"


def test_loading_and_unloading(server, paths, tmp_path):
    load, unload, folder = "/v1/load_lora_adapter", "/v1/unload_lora_adapter", str(tmp_path / "new")
    body = {"lora_name": "new", "lora_path": shutil.copytree(paths[2], folder)}
    assert "added" in server.ok(load, **body)
    first = completed(server, "new")
    shutil.copytree(paths[1], folder, dirs_exist_ok=True)
    assert first not in (completed(server, "sql"), completed(server, "chat"))  # these two displace it
    assert completed(server, "new") == first == text_of(server, LoRARequest("x", 1, paths[2]))
    assert "load_inplace" in server.refusal(load, **body)
    server.ok(load, **body, load_inplace=True)
    assert completed(server, "new") == text_of(server, "chat")
    assert "removed" in server.ok(unload, lora_name="new")
    server.refusal(unload, 404, lora_name="new")
    assert "plain model" in server.refusal(load, lora_name="base", lora_path=folder)
    other = save_adapter(tiny_checkpoint("gpt2"))
    assert "another base model" in server.refusal(load, lora_name="new", lora_path=other)
    server.refusal("/v1/completions", 404, model="new", prompt=PROMPT)


def test_strangers_name_adapters_and_give_no_paths(server, config, paths):
    (expected,) = server.llm.generate(PROMPT, GREEDY, lora_request="sql")
    with Client(config.zmq) as client:
        result = client.generate(expected.prompt_token_ids, GREEDY, adapter="sql")
        assert result.outputs[0].token_ids == expected.outputs[0].token_ids
    with LLM.connect(config.zmq) as llm, pytest.raises(InvalidRequestError, match="only to an engine that you started"):
        llm.generate(PROMPT, lora_request=LoRARequest("a", 1, paths[2]))
    with server_thread(Engine.connect(config.zmq)) as plain:
        body = {"lora_name": "a", "lora_path": paths[2]}
        assert "--allow-runtime-lora-updating" in plain.refusal("/v1/load_lora_adapter", 404, **body)


def test_a_batch_row_names_one_and_a_restart_keeps_it_whatever_became_of_its_files(server, config, paths, tmp_path):
    def run():
        files = BatchConfig(input_file=str(tmp_path / "in"), output_file=str(tmp_path / "out"), format="flat")
        return run_batch(files, config, ApiConfig(), SamplingParams(**SETTINGS), lambda _: Engine.connect(config.zmq))

    write_lines(tmp_path / "in", {"prompt": PROMPT}, {"prompt": PROMPT, "model": "sql"})
    assert run()
    records = read_records(tmp_path / "out")
    assert [records[key]["text"] for key in "12"] == [text_of(server, adapter) for adapter in (None, "sql")]

    asked, long = ["sql", "chat", LoRARequest("a", 1, paths[2])], SamplingParams(**SETTINGS | {"max_tokens": 400})
    before = server.llm.generate([PROMPT] * 3, long, lora_request=asked)
    shutil.copytree(paths[1], config.named_adapters["sql"], dirs_exist_ok=True)
    with pytest.raises(BatchError, match="a result for '2', but its model changed"):
        run()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(server.llm.generate, [PROMPT] * 3, long, lora_request=asked)
        wait_until(lambda: server.llm.stats().running)
        workers(server.core)[0].kill()
        after = running.result(120)
    assert [each.outputs[0].token_ids for each in after] == [each.outputs[0].token_ids for each in before]
    wait_until(lambda: server.llm.stats().worker_restarts == 1)


def test_the_reference_takes_an_adapter_with_the_tokenizer_of_its_base(server, paths):
    actual = server.llm.chat([user("Hi")], GREEDY, lora_request="chat")
    check_outputs_equal(Reference(paths[1]).chat([user("Hi")], GREEDY), actual, tolerance=1e-3, tie=1e-4)
