import pytest

from tests.frontend.http.servers import ENDLESS, user
from tests.helpers import wait_until

pytestmark = pytest.mark.browser

MARKUP = '<img src=x onerror="document.title=1"><b>猫</b>'


def test_tokens_stream_in_colour_and_plots_move(server, tab):
    tab.visit(server.url)
    chat = server.ok("/v1/chat/completions", messages=[user("Hi")], temperature=0, max_tokens=12, logprobs=True)
    tab.generate(prompt="Hi", temperature=0, length=12)
    colours = tab.run("[...document.querySelectorAll('#output span')].map(s => getComputedStyle(s).backgroundColor)")
    assert len(colours) == chat["usage"]["completion_tokens"] and len(set(colours)) > 1
    assert tab.text("output").rstrip("\ufffd") == chat["choices"][0]["message"]["content"].rstrip("\ufffd")
    plain = server.ok("/generate", inputs="Hi", parameters={"max_new_tokens": 12})
    assert tab.generate(mode="text") == plain["generated_text"]
    with server.open("/v1/completions", **ENDLESS):
        wait_until(lambda: tab.text("running") == "1" and tab.text("generated") != "0" and tab.text("used") != "0")
        assert tab.run("document.getElementById('generated-plot').getBBox().height") > 0
    asked = [
        event["params"]["request"]["url"] for event in tab.events if event["method"] == "Network.requestWillBeSent"
    ]
    assert all(url.startswith((server.url, "data:")) for url in asked)
    assert not [event for event in tab.events if event["method"] in ("Log.entryAdded", "Runtime.exceptionThrown")]
    tab.generate(length=9999)
    assert "this model takes 512" in tab.text("error")


def test_it_asks_for_the_key_and_shows_text_as_text(server_with, tab):
    with server_with(api_key=["key"], served_model_name=[MARKUP]) as caller:
        tab.visit(caller.url, state="API key")
        tab.fill(key="key")
        wait_until(lambda: tab.text("model") == MARKUP)
        # The page has no field for a constraint, so one is slipped in to choose the model's words.
        tab.run(f"""const real = fetch; fetch = (path, init) => real(path, !init.body ? init :
            {{...init, body: JSON.stringify({{...JSON.parse(init.body), guided_choice: [`{MARKUP}`]}})}})""")
        assert tab.generate() == MARKUP
        assert tab.run("[document.title, document.querySelectorAll('b, img[src=x]').length]") == ["Tercet", 0]
