"""The page at /, used as people use it: by mouse, finger and keyboard."""

import json
import math

import pytest
from PIL import Image

from tercet.core.config import EngineConfig
from tercet.frontend.engine.handle import Engine
from tests.checkpoints import tiny_checkpoint
from tests.frontend.http.processors import FAIL, SLOW
from tests.frontend.http.proxy import proxy_before
from tests.frontend.http.servers import ENDLESS, server_thread, user
from tests.helpers import wait_until

pytestmark = pytest.mark.browser

CHAT = "/v1/chat/completions"
MARKUP = '<img src=x onerror="document.title=1"><b>猫</b>'
SLOWLY = {"logits_processors": [SLOW], "guided_regex": "[a-z]{400}"}
BAD_GATEWAY = 502, "text/html", b"<html><h1>Bad Gateway</h1></html>"


@pytest.fixture
def proxy(server):
    with proxy_before(server) as opened:
        yield opened


def assistant(content):
    return {"role": "assistant", "content": content}


def says(proxy, text):
    proxy.extra_fields = {"guided_choice": [text]}


def test_a_conversation_is_kept_sent_and_begun_anew(proxy, tab):
    tab.visit(proxy.url)
    says(proxy, "One.")
    assert tab.ask("First", system="Be brief.") == "One." and not tab.text(".note")
    says(proxy, "Two.")
    tab.ask("Second")
    history = [{"role": "system", "content": "Be brief."}, user("First"), assistant("One.")]
    assert proxy.bodies[-1]["messages"] == [*history, user("Second")]
    assert tab.texts(".question, .answer") == ["First", "One.", "Second", "Two."]
    assert not proxy.bodies[-1].keys() & {"temperature", "max_tokens"}  # so the checkpoint's defaults hold

    says(proxy, "Too.")
    tab.click(".again")
    tab.until(".answer", "Too.")
    assert tab.answer() == "Too." and proxy.bodies[-1]["messages"] == [*history, user("Second")]
    tab.click(".edit")
    wait_until(lambda: tab.texts(".question") == ["First"] and tab.run("document.activeElement.value") == "Second")

    tab.click("#new")
    tab.ask("Third", system="")
    assert proxy.bodies[-1]["messages"] == [user("Third")] and tab.texts(".question") == ["Third"]


def test_a_double_click_on_edit_takes_back_one_turn(proxy, tab):
    tab.visit(proxy.url)
    says(proxy, "Yes.")
    questions = [f"Question {number}" for number in range(8)]  # so that the log scrolls, and its end stays in place
    for question in questions:
        tab.ask(question)
    tab.double_click(".edit", lambda: wait_until(lambda: len(tab.texts(".turn")) < 8))
    assert tab.texts(".question") == questions[:-1]
    assert tab.run("document.getElementById('prompt').value") == questions[-1]


def test_trying_again_in_vain_keeps_the_answer_and_an_error_is_not_coloured_as_a_note(proxy, tab):
    colour = "getComputedStyle([...document.querySelectorAll('{}')].at(-1)).color".format
    tab.visit(proxy.url)
    says(proxy, "Good.")
    tab.ask("First")
    broken = b'data: {"choices": [{"delta": {"content": "Ba"}}]}\n\n'
    for reply, words in [(BAD_GATEWAY, "status 502"), ((200, "text/event-stream", broken), "connection broke")]:
        proxy.replies[CHAT] = reply
        tab.click(".again")
        wait_until(lambda: words in tab.text(".note") and "earlier answer is kept" in tab.text(".note"))  # noqa: B023
        assert tab.texts(".answer") == ["Good."] and tab.run(colour(".note")) == tab.run(colour("#draft-error"))
    proxy.replies.clear()
    tab.ask("Second", length=1)
    assert proxy.bodies[-1]["messages"] == [user("First"), assistant("Good."), user("Second")]
    assert tab.text(".note").startswith("Cut off") and tab.run(colour(".note")) != tab.run(colour("#draft-error"))


def test_answers_are_the_servers_and_the_figures_move(server, tab):
    tab.visit(server.url)
    tab.show_colours()
    greedy = {"temperature": 0, "max_tokens": 12}
    reply = server.ok(CHAT, messages=[user("Hi")], **greedy)["choices"][0]["message"]["content"]
    assert tab.ask("Hi", temperature=0, length=12).rstrip("\ufffd") == reply.rstrip("\ufffd")
    colours = tab.run("[...document.querySelectorAll('.token')].map(s => getComputedStyle(s).backgroundColor)")
    assert len(set(colours)) > 1 and tab.text(".turn small").startswith("12 tokens")
    tab.choose(mode="text")
    assert tab.ask("Hi") == "Hi" + server.ok("/v1/completions", prompt="Hi", **greedy)["choices"][0]["text"]
    with server.open("/v1/completions", **ENDLESS):
        wait_until(lambda: tab.text("#running") == "1" and "0" not in (tab.text("#generated"), tab.text("#used")))
        assert tab.run("document.getElementById('generated-plot').getBBox().height") > 0
    sent = [event["params"] for event in tab.events if event["method"] == "Network.requestWillBeSent"]
    assert all(each["request"]["url"].startswith((server.url, "data:")) for each in sent)
    assert not [event for event in tab.events if event["method"] == "Log.entryAdded"]  # such as a breach of the CSP


def test_plain_text_stands_alone_and_runs_as_far_as_fits(proxy, tab):
    tab.visit(proxy.url)
    tab.choose(mode="text")
    tab.show_colours()
    says(proxy, " 😀 é\n猫")
    assert tab.ask("A") == "A 😀 é\n猫" and tab.texts(".token") == list(" 😀 é\n猫")
    tab.ask("b" * 400)
    assert [(body["prompt"], body["max_tokens"]) for body in proxy.bodies] == [("A", 256), ("b" * 400, 111)]


def test_text_stays_text(server_with, tab):
    with server_with(served_model_name=[MARKUP]) as caller, proxy_before(caller) as proxy:
        tab.visit(proxy.url)
        says(proxy, MARKUP)
        assert tab.ask(MARKUP) == tab.text(".question") == tab.text("#model") == MARKUP
        tab.show_colours()
        assert tab.text(".answer") == MARKUP
        tab.click(".token")
        proxy.replies[CHAT] = 400, "application/json", json.dumps({"error": {"message": MARKUP}}).encode()
        tab.ask("Hi")
        assert tab.text(".note").startswith(MARKUP)
        assert tab.run("[document.title, document.querySelectorAll('main b, img').length]") == ["Tercet", 0]


def test_a_refused_key_is_said_to_be_refused(server_with, tab):
    with server_with(api_key=["clé"]) as caller:
        tab.visit(caller.url, state="needs a key")
        assert not tab.text("#key-error") and tab.run("document.activeElement.id") == "key"
        tab.send("Hi")
        tab.until("#draft-error", "API key")
        unusual = "This key was refused. It has an unusual character, such as a curly quote or a space."
        for key, words in {"“key”": unusual, " wrong": "This key was refused.", "a\x7fb": unusual}.items():
            tab.fill(key=key)
            tab.press("Enter")
            wait_until(lambda: tab.text("#key-error") == words)  # noqa: B023
            assert tab.text("#state") == "key refused" and tab.in_view("#key-error")
        tab.fill(key=" clé ")
        tab.click("#lock button")
        tab.until("#state", "ready")
        assert not tab.texts("#lock") and tab.ask("Hi", length=8)


def test_everything_is_reached_by_keyboard(server, proxy, tab):
    tab.visit(proxy.url)
    says(proxy, "ab猫")
    tab.fill(prompt="Hi")
    tab.press("Enter", shift=True)
    tab.press("Enter")
    tab.until(".answer", "猫")
    assert tab.answer() == "ab猫" and proxy.bodies[0]["messages"] == [user("Hi\n")]
    tab.press("Tab", shift=True)
    tab.press(" ")  # the switch for the colours
    for _ in ("Edit", "Try again", "Copy", "the answer"):
        tab.press("Tab", shift=True)
    scored = server.ok(CHAT, messages=[user("Hi\n")], guided_choice=["ab猫"], logprobs=True, top_logprobs=5)
    first = scored["choices"][0]["logprobs"]["content"][0]
    names = [json.loads(name) for name in tab.texts("#alternatives code")]
    assert names[:5] == [other["token"] for other in first["top_logprobs"]] and "a" in names
    assert f"{100 * math.exp(first['top_logprobs'][0]['logprob']):.1f}%" in tab.texts("#alternatives div")[0]
    tab.press("ArrowRight")
    assert tab.texts("#alternatives .chosen code") == ['"b"']
    tab.press("End")
    assert len(tab.texts("#alternatives .chosen")) == 3  # one for each of the character's bytes
    tab.press("Escape")
    assert not tab.texts("#alternatives")
    tab.press("Tab")
    assert tab.run("document.activeElement.textContent") == "Copy"


def test_everything_is_reached_on_a_phone(proxy, tab):
    tab.visit(proxy.url, phone=True)
    tab.show_colours()
    says(proxy, "a\n" * 30 + "w" * 60 + "\n")
    tab.fill(prompt="Hi")
    tab.press("Enter")  # a phone has no Shift+Enter
    assert not tab.texts(".turn")
    tab.ask("x" * 100)
    wait_until(lambda: tab.in_view(".turn footer"))
    assert tab.run("[innerWidth, document.documentElement.scrollWidth]") == [360, 360]
    assert all(tab.in_view(each) and tab.box(each)["height"] >= 44 for each in ("#send", "#new", "#toggle", "#prompt"))
    for selector, name in {".token": r'"\n"', ".token:nth-last-child(2)": '"w"'}.items():
        tab.click(selector)
        tab.until("#alternatives .chosen code", name)
        assert tab.in_view("#alternatives")
    tab.click("h1")
    wait_until(lambda: not tab.texts("#alternatives"))
    tab.click("#toggle")
    wait_until(lambda: tab.in_view("#temperature") and tab.in_view("#running"))


def test_stop_always_stops_and_keeps_what_came(server, proxy, tab):
    tab.visit(proxy.url)
    proxy.extra_fields = SLOWLY
    tab.send("Hi")
    wait_until(lambda: tab.text(".answer"))
    tab.fill(length=-1, prompt="Next")
    tab.press("Enter")  # neither sends nor stops
    assert tab.text("#send") == "Stop"
    tab.click("#send")
    partial = tab.answer()
    assert tab.text(".note") == "Stopped." and 0 < len(partial) < 400
    server.idle()
    tab.send("Next")
    tab.until("#draft-error", "Max tokens must be")
    tab.send("Next", length="")
    wait_until(lambda: len(proxy.bodies) == 2)
    assert proxy.bodies[1]["messages"] == [user("Hi"), assistant(partial), user("Next")]
    tab.click("#new")
    tab.until("#send", "Send")
    assert not tab.texts(".turn")
    server.idle()


def test_every_way_that_an_answer_ends_is_put_in_words(proxy, tab):
    def note(prompt="Hi", **settings):
        tab.ask(prompt, **settings)
        wait_until(lambda: tab.in_view(".note"))
        words = tab.text(".note")
        tab.click("#new")
        return words

    tab.visit(proxy.url)
    tab.send(" \n")
    tab.until("#draft-error", "Type something first.")
    proxy.extra_fields = {"logit_bias": {"2": 100}}
    assert note() == "The model ended without writing an answer."
    proxy.extra_fields = {"ignore_eos": True}
    assert note(length=3).startswith("Cut off after 3 tokens. Raise Max tokens")
    assert "context of 512 tokens. Shorten the text, lower Max tokens, or start a new" in note(length=9999)
    assert "context of 512 tokens is full" in note("a" * 470, length="")
    assert "context of 512 tokens. Shorten the text or start a new conversation." in note("a" * 600)
    proxy.extra_fields = {"logits_processors": [FAIL], "ignore_eos": True}
    assert "no fourth token" in note()
    says(proxy, "Half")
    proxy.edits[CHAT] = lambda events: events[: events.rindex(b"data: {") + 20]
    assert note().startswith("The connection broke before the answer ended.")
    for reply, words in {
        BAD_GATEWAY: "A proxy or another program answered in place of the server, with status 502.",
        (200, "text/html", b"<p>Log in</p>"): "Something other than Tercet answered",
        (413, "text/html", b"<p>Too large</p>"): "The request is too large",
        (429, "application/json", b"{}"): "The server is busy.",
    }.items():
        proxy.replies[CHAT] = reply
        assert note().startswith(words)


def test_a_message_that_failed_is_kept_in_view_and_out_of_the_conversation(proxy, tab):
    tab.visit(proxy.url)
    proxy.replies[CHAT] = BAD_GATEWAY
    tab.ask("Lost")
    assert tab.text(".note").endswith("Later messages are sent without this one.")
    proxy.replies.clear()
    tab.ask("Found", length=2)
    assert proxy.bodies[-1]["messages"] == [user("Found")] and tab.texts(".question") == ["Lost", "Found"]


def test_a_server_that_hangs_or_recovers_is_not_shown_as_ready(proxy, tab):
    tab.visit(proxy.url)
    proxy.edits["/stats"] = lambda stats: stats.replace(b'"ready"', b'"recovering"')
    tab.until("#trouble", "restarting a worker")
    proxy.awake.clear()
    tab.until("#state", "not answering")
    assert tab.in_view("#trouble") and tab.texts("#monitor b") == ["–"] * 4 and not tab.text("#model")
    proxy.replies["/info"] = BAD_GATEWAY
    proxy.awake.set()
    tab.until("#trouble", "status 502")
    proxy.replies.clear()
    proxy.edits.clear()
    tab.until("#state", "ready")
    assert not tab.text("#trouble") and tab.text("#running") == "0"


def test_a_stopped_server_and_then_a_model_that_reads_pictures(server_with, tab, tmp_path):
    with server_with(served_model_name=["chatty"]) as first:
        tab.visit(first.url)
        tab.ask("Hi", length=8)
    tab.until("#state", "unreachable")
    tab.ask("Still there?")
    assert "cannot be reached" in tab.text(".note") and not tab.text("#model") and not tab.text("#totals")

    engine = Engine.start(EngineConfig(model=tiny_checkpoint("trocr"), num_kv_blocks=64))
    with server_thread(engine, port=first.address[1], served_model_name=["reader"]) as second:
        tab.until(".divider", "another model, reader")
        tab.until("#prompt-label", "not an instruction")
        assert tab.text("#model") == "reader"
        assert not tab.texts("#mode, #system") and tab.run("document.getElementById('temperature').placeholder") == "0"
        tab.send("Read this")
        tab.until("#draft-error", "Add a picture first.")
        Image.new("RGB", (40, 30), "red").save(picture := tmp_path / "red.png")
        readings = set()
        for _ in range(3):
            tab.attach(picture, picture)
            tab.until("#draft-error", "red.png was not added: this model takes one picture at a time.")
            readings.add(tab.ask(""))
        assert len(readings) == 1 and second.stats()["total"]["generated_tokens"] > 3
        tab.attach(picture)
        assert tab.ask("Total:").startswith("Total:")
