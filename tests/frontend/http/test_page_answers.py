"""What the page does with an answer: Markdown, copying, the colours, and keeping it through a reload."""

import base64
import contextlib
import hashlib
import json
import re
from pathlib import Path

import pytest

from tercet.frontend.http.handlers import PAGE
from tests.frontend.http.browser import INSECURE_HOST
from tests.frontend.http.proxy import proxy_before
from tests.frontend.http.servers import server_thread, user
from tests.frontend.scripted import scripted_engine
from tests.helpers import wait_until

CHAT = "/v1/chat/completions"
CODE = 'if a < b:\n\tprint("<b>猫</b> &amp;")'
DOCUMENT = f"""# Title
Some **bold**, *slanted* and `a<b` text,
and [a link](https://example.com/a?b=1&c=2).

3. three
4. four
   - inner

> quoted

| left | right |
| --- | ---: |
| a | 1 |

```python
{CODE}
```

[1]: https://example.com/source
"""
HOSTILE = [
    "<script>document.title = 1</script>",
    '<img src="/seen" onerror="document.title = 1">',
    '<a href="https://example.com">a</a> <!-- b -->',
    "<style>body { display: none }</style>",
    "[a](javascript:document.title=1)",
    "[a](JaVaScRiPt:document.title=1)",
    "<javascript:document.title=1>",
    "[a](data:text/html,b)",
    "[a](file:///etc/hosts)",
    "[a](/models/unload)",
    "![a](data:image/png;base64,AAAA)",
]


class Writer:
    """A served model whose answers the test writes."""

    def __init__(self, tab, caller, engine, core):
        self.tab, self.caller, self.engine, self.core = tab, caller, engine, core

    def begin(self, prompt="Hi"):
        known = len(self.core.requests)
        self.tab.send(prompt)
        wait_until(lambda: len(self.core.requests) > known)

    def write(self, text):
        tokens = self.engine.tokenizer.encode(text, add_special_tokens=False)
        self.core.emit(tokens, request=self.core.requests[-1].id)

    def end(self):
        self.core.end("stop", request=self.core.requests[-1].id)
        self.core.finish(request=self.core.requests[-1].id)
        return self.tab.answer()

    def says(self, text, prompt="Hi"):
        self.begin(prompt)
        self.write(text)
        return self.end()


@contextlib.contextmanager
def served(tab, **options):
    engine, core = scripted_engine(max_model_len=4096)
    with server_thread(engine, **options) as caller:
        try:
            yield Writer(tab, caller, engine, core)
        finally:
            for request in list(core.open):
                core.finish(request=request)


@pytest.fixture
def writer(tab):
    with served(tab) as made:
        tab.visit(made.caller.url)
        yield made


def attributes(tab, selector, name):
    return tab.run(f"[...document.querySelectorAll('{selector}')].map(each => each.getAttribute('{name}'))")


def stream_of(*deltas):
    events = [json.dumps({"choices": [{"delta": delta, "finish_reason": "stop"}]}) for delta in deltas]
    return 200, "text/event-stream", "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode()


def fill_storage(tab, room):
    """Leaves about `room` characters."""
    tab.run(f"""{{
        sessionStorage.clear();
        let size = 0;
        for (let step = 1 << 23; step; step >>= 1) {{
            try {{ sessionStorage.other = "x".repeat(size + step); size += step; }} catch {{}}
        }}
        sessionStorage.other = "x".repeat(size - {room});
    }}""")


def test_the_markdown_library_is_the_release_that_its_licence_and_the_docs_name():
    notice = (PAGE / "markdown-it.txt").read_text(encoding="utf-8")
    library = (PAGE / "markdown-it.js").read_bytes()
    release = re.match(rb"/\*! (markdown-it \S+)", library)[1].decode()
    assert hashlib.sha256(library).hexdigest() in notice and release in notice
    assert release in (Path(__file__).parents[3] / "docs/page.md").read_text(encoding="utf-8")


@pytest.mark.browser
def test_markdown_is_the_same_whether_it_streams_or_comes_whole(writer, tab):
    writer.says(DOCUMENT)
    shown = {"h1": "Title", "strong": "bold", "em": "slanted", "p code": "a<b", "ol ul li": "inner"}
    shown |= {"blockquote": "quoted", "td.align-right": "1", "pre": CODE, "figcaption span": "python"}
    assert {selector: tab.text(f".answer {selector}") for selector in shown} == shown
    assert attributes(tab, ".answer ol", "start") == ["3"] and len(tab.texts(".answer br")) == 1
    assert attributes(tab, ".answer a", "href") == ["https://example.com/a?b=1&c=2", "https://example.com/source"]
    assert set(attributes(tab, ".answer a", "rel")) == {"noopener noreferrer"}

    writer.begin()
    for start in range(0, len(DOCUMENT), 7):
        writer.write(DOCUMENT[start : start + 7])
        tab.run("0")  # a pause, in which the page draws
    writer.end()
    assert tab.run("{ const [whole, streamed] = document.querySelectorAll('.answer'); whole.isEqualNode(streamed) }")


@pytest.mark.browser
def test_code_is_shown_selected_and_copied_while_it_streams(writer, tab):
    writer.begin()
    writer.write("Run **this**:\n```sh\necho a")
    tab.until(".answer pre", "echo a")
    tab.click(".code .copy")
    tab.until(".code .copy", "Copied")
    assert tab.pasted() == "echo a"
    tab.run("""{
        const text = document.querySelector(".answer code").firstChild;
        getSelection().setBaseAndExtent(text, 0, text, 4);
    }""")
    writer.write("bc\n```\nDone.")
    tab.until(".answer p", "Done.")
    assert tab.text(".answer pre") == "echo abc" and tab.run("getSelection().toString()") == "echo"


@pytest.mark.browser
def test_html_and_unsafe_links_stay_text_and_no_image_is_fetched(writer, tab):
    writer.says("\n\n".join(HOSTILE))
    assert tab.texts(".answer p") == HOSTILE
    assert attributes(tab, ".answer a", "href") == ["https://example.com"]  # the address within the text
    picture = f"{writer.caller.url}/seen.png"
    writer.says(f"![a cat]({picture}) [![b]({picture})](https://example.com) [c](java&#115;cript:d)")
    assert tab.texts(".turn:last-child .answer a") == ["Image: a cat", "Image: b"]
    assert tab.run("[document.title, document.querySelectorAll('img, style, main script').length]") == ["Tercet", 0]
    sent = [event["params"]["request"] for event in tab.events if event["method"] == "Network.requestWillBeSent"]
    assert sent and not [request for request in sent if "seen" in request["url"]]
    assert not [event for event in tab.events if event["method"] == "Log.entryAdded"]  # such as a breach of the CSP
    assert tab.run("try { document.body.innerHTML = 'a' } catch (error) { error.name }") == "TypeError"


@pytest.mark.browser
@pytest.mark.parametrize("host", ["127.0.0.1", INSECURE_HOST])
def test_code_and_answers_are_copied_as_the_model_wrote_them(writer, tab, host):
    text = f"**{host}**\n```\n{CODE}\n```"
    with proxy_before(writer.caller) as proxy:
        tab.visit(proxy.url.replace("127.0.0.1", host))
        assert tab.run("isSecureContext") == (host != INSECURE_HOST)
        writer.says(text)
        for button, copied in {".code .copy": CODE, "footer .copy": text}.items():
            tab.click(button)
            tab.until(button, "Copied")
            assert tab.run("document.activeElement.className") == "copy" and tab.pasted() == copied
        tab.run("navigator.clipboard && (navigator.clipboard.writeText = null); document.execCommand = () => false")
        tab.click("footer .copy")
        tab.until("footer .copy", "Not copied")


@pytest.mark.browser
def test_the_switch_shows_the_tokens_even_in_the_middle_of_an_answer(writer, tab):
    writer.says("*One*")
    writer.begin()
    writer.write("**猫")
    tab.until(".answer", "猫")
    assert not tab.texts(".token")
    tab.show_colours()
    writer.write("**")
    assert writer.end() == "**猫**" and "".join(tab.texts(".token")) == "*One***猫**"
    tab.click("#colours")
    assert tab.texts(".answer") == ["One", "猫"] and not tab.texts(".token, #legend")


@pytest.mark.browser
def test_reasoning_is_shown_apart_and_not_sent_back(writer, tab):
    with proxy_before(writer.caller) as proxy:
        tab.visit(proxy.url)
        proxy.replies[CHAT] = stream_of({"reasoning": "Let me see."}, {"content": "Yes."})
        tab.ask("First")
        assert tab.texts(".answer details p, .answer > .markdown") == ["Let me see.", "Yes."]
        tab.ask("Second")
        assert proxy.bodies[-1]["messages"][1] == {"role": "assistant", "content": "Yes."}


@pytest.mark.browser
def test_a_reload_keeps_the_conversation_and_the_settings_but_not_the_key(tab):
    def unlock():
        tab.fill(key="s3cret")
        tab.press("Enter")
        tab.until("#state", "ready")

    with served(tab, api_key=["s3cret"]) as writer:
        tab.visit(writer.caller.url, state="needs a key")
        unlock()
        tab.fill(system="Be brief.", temperature=0.5)
        writer.says("**One**", "First")
        writer.begin("Second")
        writer.write("Tw")
        tab.until(".answer", "Tw")
        tab.show_colours()
        tab.fill(prompt="Third")
        tab.reload(state="needs a key")
        stored = tab.run("JSON.stringify([sessionStorage, localStorage, document.cookie, history.state])")
        assert "First" in stored and "s3cret" not in stored and not tab.value("key")
        unlock()
        assert tab.texts(".question, .answer") == ["First", "**One**", "Second", "Tw"] and tab.texts(".token")
        assert tab.text(".note") == "Stopped by a reload."
        assert [tab.value(id_) for id_ in ("prompt", "temperature")] == ["Third", "0.5"]
        writer.says("Three", "Third")
        prompt = writer.engine.tokenizer.decode(writer.core.requests[-1].prompt_token_ids)
        assert re.search(r"Be brief\..*First.*\*\*One\*\*.*Second.*Tw.*Third", prompt, re.DOTALL)
        tab.click("#new")
        tab.reload(state="needs a key")
        assert "First" not in tab.run("JSON.stringify(sessionStorage)")


@pytest.mark.browser
def test_a_full_storage_gives_up_the_tokens_and_then_the_pictures_and_then_says_so(tab, tmp_path):
    (picture := tmp_path / "cat.png").write_bytes(b"x" * 6000)
    engine, _ = scripted_engine(max_images=1)
    token = {"token": "a", "logprob": -1, "bytes": [97]}
    event = {"choices": [{"delta": {"content": "a" * 400}, "logprobs": {"content": [token] * 400}}]}
    event["choices"][0]["finish_reason"] = "stop"
    with server_thread(engine) as caller, proxy_before(caller) as proxy:
        proxy.replies[CHAT] = 200, "text/event-stream", f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode()
        tab.visit(proxy.url)
        tab.show_colours()
        tab.attach(picture)
        tab.ask("First")
        assert len(tab.texts(".token")) == 400

        fill_storage(tab, 12_000)
        tab.reload()
        assert tab.text(".answer") == "a" * 400 and not tab.texts(".token")
        assert attributes(tab, ".question img", "src")[0].endswith(base64.b64encode(picture.read_bytes()).decode())

        fill_storage(tab, 3000)
        tab.reload()
        assert tab.text(".question") == "cat.png (not kept)First" and "sent without this one" in tab.text(".note")
        tab.click(".again")
        tab.until("#draft-error", "did not keep")
        tab.ask("Second")
        assert proxy.bodies[-1]["messages"] == [user("Second")] and not tab.text("#unkept")

        fill_storage(tab, 10)
        assert tab.ask("Third") and "a reload will lose" in tab.text("#unkept")


@pytest.mark.browser
@pytest.mark.parametrize(
    "script",
    [
        "Object.defineProperty(window, 'sessionStorage', {get() { throw new DOMException('', 'SecurityError') }})",
        "sessionStorage['tercet-1:/'] = '{\"conversations\": [{'",
        """sessionStorage['tercet-1:/'] = '{"conversations": [{"turns": [{}]}], "forms": 1, "model": []}'""",
    ],
)
def test_the_page_works_with_a_storage_that_is_blocked_or_damaged(writer, tab, script):
    tab.call("Page.enable")
    added = tab.call("Page.addScriptToEvaluateOnNewDocument", source=script)
    tab.reload()
    tab.call("Page.removeScriptToEvaluateOnNewDocument", **added)
    assert writer.says("Yes.") == "Yes." and bool(tab.text("#unkept")) == ("SecurityError" in script)
