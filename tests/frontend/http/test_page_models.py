"""The page before several models, and its screens for those that write no text."""

import json
import threading
from array import array

import pytest

from tercet.core.protocol.messages import PoolingInfo
from tests.frontend.http import test_several_models
from tests.frontend.http.test_several_models import offer, shelf, statuses  # noqa: F401
from tests.frontend.scripted import tokenizer_named
from tests.helpers import wait_until

# ruff: noqa: F811

LABELS = ["sad", "<b>glad</b>", *"abcdefghij"]
# What each model gives for a prompt with this word in it.
VECTORS = {
    "embedder": {"cat": [1, 0], "kitten": [0.8, 0.6], "tax": [-0.6, 0.8]},
    "reranker": {"kitten": [7.5], "tax": [-11], "dog": [-1.75]},
    "classifier": {"cat": [0.25, 0.75, *[0] * 10]},
}


@pytest.fixture
def server(shelf, monkeypatch):
    pooling = PoolingInfo(task="classify", size=len(LABELS), labels=LABELS)
    monkeypatch.setitem(test_several_models.POOLING, "classifier", pooling)
    monkeypatch.setitem(test_several_models.TASKS, "classifier", ("classify",))
    write = shelf.answer

    def answer(name, request):
        if not request.pooling:
            return write(name, request)
        prompt = tokenizer_named("tiny").decode(request.prompt_token_ids)
        vector = next((vector for word, vector in VECTORS[name].items() if word in prompt), None)
        shelf.cores[name].open[request.id].on_vector(array("f", vector).tobytes())
        shelf.cores[name].finish(request=request.id)

    shelf.answer = answer
    with shelf.server("embedder", "chat", "other & co", "reranker", "classifier") as caller:
        yield caller


def visit(tab, server, model, **options):
    tab.visit(server.url, state="not loaded", **options)
    tab.choose(models=model)


def options_of(tab):
    return tab.run("[...document.getElementById('models').options].map(each => each.textContent)")


def scores(tab):
    tab.until("#result", ".")
    return list(zip(tab.texts(".scored"), tab.texts(".score"), strict=True))


def bars(tab):
    return tab.run("[...document.querySelectorAll('.bar')].map(bar => +bar.style.getPropertyValue('--share'))")


def wait_for_a_whole_look(tab):
    def num_looks():
        tab.run("0")  # which collects the events
        sent = [event["params"]["request"] for event in tab.events if event["method"] == "Network.requestWillBeSent"]
        return sum(request["url"].endswith("/models") for request in sent)

    before = num_looks()
    wait_until(lambda: num_looks() >= before + 2)


def test_info_without_autoload_neither_loads_a_model_nor_keeps_it(shelf, server):
    assert server.get("/info?model=chat&autoload=false").status_code == 409 and not shelf.loads
    loaded = server.get("/info?model=chat").json()
    entry = shelf.models.find("chat")
    wait_until(lambda: not entry.holders)
    used = entry.last_used
    assert server.get("/info?model=chat&autoload=false").json() == loaded and entry.last_used == used


@pytest.mark.browser
def test_looking_and_choosing_load_nothing_and_keep_nothing(shelf, server, tab):
    tab.visit(server.url, state="not loaded")
    names = ["chat", "other & co", "embedder", "reranker", "classifier"]
    assert tab.value("models") == "chat" and options_of(tab) == [f"{name} · not loaded" for name in names]
    tab.run("document.getElementById('models').focus()")
    headlines = []
    for _ in names[1:]:
        tab.press("ArrowDown")
        headlines += tab.texts("main h2")
    assert headlines == ["Start a conversation", "Compare texts", "Rank passages", "Classify a text"]
    wait_for_a_whole_look(tab)
    assert not shelf.loads

    shelf.use("classifier")
    used = shelf.models.find("classifier").last_used
    tab.until("#state", "ready")
    assert options_of(tab)[-1] == "classifier · loaded" and tab.text("#running") == "0"
    assert shelf.models.find("classifier").last_used == used
    server.ok("/models/unload", model="classifier")
    tab.until("#state", "not loaded")
    wait_for_a_whole_look(tab)
    assert shelf.loads == ["classifier"] and tab.text("#running") == "–"


@pytest.mark.browser
def test_each_model_has_its_conversation_and_a_first_message_loads_it(shelf, server, tab):
    shelf.slow["chat"] = threading.Event()
    visit(tab, server, "chat")
    tab.send("First")
    tab.until("#state", "loading")
    assert tab.text("#send") == "Stop" and tab.value("prompt") == "First"
    shelf.silent.add("chat")
    shelf.slow["chat"].set()
    wait_until(lambda: "chat" in shelf.cores and shelf.cores["chat"].requests)

    tab.choose(models="other & co")  # while the first still answers
    assert not tab.texts(".turn") and tab.text("#send") == "Send"
    tab.choose(mode="text")
    assert tab.ask("Second").startswith("Second") and len(shelf.cores["other & co"].requests) == 1
    shelf.answer("chat", shelf.cores["chat"].requests[0])
    tab.choose(models="chat")
    assert tab.answer() and tab.texts(".question") == ["First"]
    tab.choose(models="other & co")
    tab.reload()
    assert tab.value("models") == "other & co" and tab.texts(".question") == ["Second"]


@pytest.mark.browser
def test_a_model_that_fails_says_why_and_the_others_work(shelf, server, tab):
    shelf.faults["chat"] = lambda: "Its <b>weights</b> are damaged."
    visit(tab, server, "chat")
    tab.send("Hi")
    tab.until("#trouble", "Its <b>weights</b> are damaged.")
    assert tab.text("#state") == "failed" and tab.value("prompt") == "Hi" and options_of(tab)[0] == "chat · failed"
    tab.choose(models="other & co")
    assert not tab.text("#trouble") and not tab.text("#draft-error")
    tab.click("#load")
    tab.until("#state", "ready")
    assert not tab.texts("#absence") and tab.run("document.activeElement.id") == "prompt" and tab.ask("Hi")


@pytest.mark.browser
def test_an_embedder_shows_similarities_and_its_embedding(server, tab):
    visit(tab, server, "embedder")
    assert not tab.texts("#settings, #composer")
    tab.click("#run")
    tab.until("#measure-error", "Type a text first.")
    tab.fill(subject="cat")
    tab.press("Enter", control=True)
    tab.until("#embedding", "of 2 numbers")
    tab.click("#embedding .copy")
    tab.until("#embedding .copy", "Copied")
    assert json.loads(tab.pasted()) == [1, 0] and not tab.texts(".score")
    tab.fill(list="tax\n\n a <i>kitten</i> ")
    tab.click("#run")
    tab.until("#result-title", "Most similar")
    assert scores(tab) == [("a <i>kitten</i>", "0.800"), ("tax", "-0.600")] and bars(tab) == pytest.approx([0.8, 0])
    assert tab.texts("#scores small") == ["line 3", "line 1"]
    tab.reload()
    assert tab.value("subject") == "cat" and len(scores(tab)) == 2
    tab.click("#new")
    assert not tab.value("list") and not tab.texts("#result")


@pytest.mark.browser
def test_a_reranker_ranks_passages_on_a_phone(server, tab):
    visit(tab, server, "reranker", phone=True)
    tab.fill(subject="Which purrs?")
    tab.click("#run")
    tab.until("#measure-error", "Add a passage")
    long = "kitten" * 20
    tab.fill(list=f"tax\n{long}\ndog")
    tab.press("Enter", control=True)  # a second tap so soon would be a double tap
    assert scores(tab) == [(long, "7.500"), ("dog", "-1.750"), ("tax", "-11.000")] and bars(tab) == [1, 0.5, 0]
    assert tab.in_view("#models") and tab.in_view(".score") and tab.run("document.documentElement.scrollWidth") == 360
    assert statuses(server)["embedder"] == "unloaded"
    tab.fill(list="tax " * 600)
    tab.press("Enter", control=True)
    tab.until("#measure-error", "Shorten it.")
    assert "truncate" not in tab.text("#measure-error") and not tab.texts("#result")


@pytest.mark.browser
def test_a_classifier_shows_its_best_labels_and_can_be_stopped(shelf, server, tab):
    visit(tab, server, "classifier")
    tab.fill(subject="cat")
    tab.click("#run")
    assert scores(tab)[:2] == [("<b>glad</b>", "0.750"), ("sad", "0.250")] and not tab.texts("#list")
    assert len(scores(tab)) == 10 and "10 of 12 labels" in tab.text("#remark")
    shelf.silent.add("classifier")
    core = shelf.cores["classifier"]
    tab.click("#example")
    wait_until(lambda: core.open)
    tab.click("#run")
    tab.until("#run", "Classify")
    wait_until(lambda: core.aborts)
    core.finish(request=core.requests[-1].id)
