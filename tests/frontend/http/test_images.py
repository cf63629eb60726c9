import base64
import contextlib
import io
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from tercet.core.config import EngineConfig
from tercet.frontend.api import media
from tercet.frontend.engine.handle import Engine
from tests.checkpoints import tiny_checkpoint
from tests.frontend.http.servers import server_thread, user

URL = "/v1/chat/completions"
LIMIT = 100_000


def png(colour):
    Image.new("RGB", (40, 30), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def asking(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [user([*parts, {"type": "text", "text": "What?"}])], "temperature": 0, "max_tokens": 4}


def scores(caller, url):
    return caller.ok(URL, **asking(url), logprobs=True)["choices"][0]["logprobs"]


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        moves = {"/moved": "/red é", "/loop": "/loop", "/away": f"http://localhost:{self.server.server_port}/red"}
        self.send_response(302 if self.path in moves else 404 if self.path == "/lost" else 200)
        self.send_header("Location", moves.get(self.path, ""))
        self.end_headers()
        with contextlib.suppress(OSError):
            for _ in range(100 if self.path == "/drip" else 0):
                self.wfile.write(b".")
                time.sleep(0.05)
            self.wfile.write(png("red").ljust(LIMIT + 1 if self.path == "/large" else 0))

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as mock:
        mock.seen, mock.url = [], f"http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (folder / "open").mkdir()
    for name in ("open/red one.png", "open-not.png"):
        (folder / name).write_bytes(png("red"))
    (folder / "open/link.png").symlink_to(folder / "open-not.png")
    return folder


@pytest.fixture(scope="module")
def closed(folder):
    """A server with the defaults."""
    with server_thread(
        Engine.start(EngineConfig(model=tiny_checkpoint("idefics3"), zmq=f"ipc://{folder}/s"))
    ) as caller:
        yield caller


@pytest.fixture(scope="module")
def opened(closed, folder):
    options = {"allowed_media_domains": ["127.0.0.1"], "allowed_local_media_path": str(folder / "open")}
    with server_thread(Engine.connect(f"ipc://{folder}/s"), max_body_bytes=LIMIT, **options) as caller:
        yield caller


def test_data_urls_reach_the_model_and_broken_ones_are_refused(closed):
    red = scores(closed, data_url(png("red")))
    assert scores(closed, data_url(png("blue"))) != red == scores(closed, data_url(png("red")))
    for broken in (data_url(png("red")[:60]), data_url(b"text"), "data:image/png;base64,%", ""):
        assert "image" in closed.refusal(URL, **asking(broken))


def test_a_rendered_chat_gives_the_same_reply_from_its_ids_and_features(closed):
    body = asking(data_url(png("red"))) | {"max_tokens": 2, "logprobs": True, "return_token_ids": True}
    chat = closed.ok(URL, **body)
    rendered = closed.ok(f"{URL}/render", **body)
    assert rendered["token_ids"] == chat["prompt_token_ids"]
    assert rendered["features"]["mm_placeholders"]["image"]
    settings = {"temperature": 0, "max_tokens": 2, "logprobs": 0}
    (choice,) = closed.ok("/inference/v1/generate", **rendered, sampling_params=settings)["choices"]
    expected = [entry["logprob"] for entry in chat["choices"][0]["logprobs"]["content"]]
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == expected

    rendered["features"]["kwargs_data"]["image"] = [__file__]
    assert "data URL" in closed.refusal("/inference/v1/generate", **rendered)


def test_a_picture_in_a_tgi_prompt_is_not_read_as_text(closed):
    assert "image in inputs" in closed.refusal("/generate", 422, inputs=f"![]({data_url(png('red'))})What?")


def test_by_default_nothing_is_fetched_or_read(closed, host, folder):
    path = folder / "open/red one.png"
    assert "--allowed-media-domains" in closed.refusal(URL, **asking(f"{host.url}/red"))
    assert "--allowed-media-domains" in closed.refusal("/tokenize", **asking(f"{host.url}/red"))
    assert "--allowed-local-media-path" in closed.refusal(URL, **asking(path.as_uri()))
    assert "data URL" in closed.refusal(URL, **asking(str(path)))
    assert host.seen == []


def test_allowed_hosts_and_files_give_the_same_answer(opened, host, folder):
    expected = scores(opened, data_url(png("red")))
    for url in (f"{host.url}/red?a=1", f"{host.url}/moved", (folder / "open/red one.png").as_uri()):
        assert scores(opened, url) == expected


def test_fetching_has_limits(opened, host, monkeypatch):
    assert "'localhost' is not in" in opened.refusal(URL, **asking(f"{host.url}/away"))
    assert host.seen == ["/away"]
    assert "limit_mm_per_prompt" in opened.refusal(URL, **asking(*[f"{host.url}/red"] * 50))
    assert len(host.seen) <= 5
    for path, words in {"/loop": "over 3 times", "/lost": "answered 404", "/large": "over 100,000 bytes"}.items():
        assert words in opened.refusal(URL, **asking(host.url + path))
    for url in ("http://127.0.0.1:99999/", "http://127.0.0.1:port/", "http:", f"https{host.url[4:]}/red"):
        assert "An image URL cannot be used" in opened.refusal(URL, **asking(url))
    monkeypatch.setattr(media, "FETCH_SECONDS", 0.3)
    assert "over 0.3 seconds" in opened.refusal(URL, **asking(f"{host.url}/drip"))


@pytest.mark.parametrize("name", ["open-not.png", "open/../open-not.png", "open/link.png", "open", "open/absent.png"])
def test_no_file_outside_the_folder_is_read(opened, folder, name):
    assert "names no file under" in opened.refusal(URL, **asking(f"file://{folder}/{name}"))


@pytest.mark.browser
def test_the_page_keeps_pictures_in_the_conversation(closed, opened, tab, folder):
    red, text, large = folder / "open-not.png", folder / "text.png", folder / "large.png"
    text.write_text("no picture")
    large.write_bytes(png("red").ljust(LIMIT))
    tab.visit(opened.url)
    tab.show_colours()
    tab.attach(large, text)
    tab.until("#draft-error", "large.png was not added: the server takes files of up to 73 KiB.")
    tab.ask("What?", temperature=0, length=4)
    assert "image is damaged" in tab.text(".note")
    tab.attach(red)
    tab.ask("What?")
    assert tab.run("[...document.querySelectorAll('.question img')].at(-1).naturalWidth") == 40
    chances = tab.run("[...document.querySelectorAll('.token')].map(s => +s.style.getPropertyValue('--chance'))")
    shown = [entry["logprob"] for entry in scores(closed, data_url(png("red")))["content"]]
    assert math.log(chances[0]) in [pytest.approx(sum(shown[:count])) for count in range(1, 5)]  # one character's
    tab.attach(*[red] * 4)
    tab.send("And these?")
    tab.until("#draft-error", "takes 4 pictures in a conversation")
    for left in (3, 2, 1, 0):
        tab.click("#pictures button")
        assert len(tab.texts("#pictures button")) == left
    tab.ask("And now?")
    assert tab.text(".note").startswith("Cut off after 4 tokens")


def test_an_image_is_the_same_in_every_dialect_and_is_seen_in_a_result(closed):
    url = data_url(png("red"))
    chat = closed.ok(URL, **asking(url))
    text, length = chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    response = closed.ok("/v1/responses", input=[user(parts)], temperature=0, max_output_tokens=4)
    assert (response["output"][0]["content"][0]["text"], response["usage"]["input_tokens"]) == (text, length)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    body = asking() | {"messages": [user([image, {"type": "text", "text": "What?"}])]}
    assert closed.ok("/v1/messages", **body)["content"][0]["text"] == text

    def count(*result):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        messages = [user("Hi"), call, user([{"type": "tool_result", "tool_use_id": "1", "content": result}])]
        return closed.ok("/v1/messages/count_tokens", messages=messages)["input_tokens"]

    assert count(image, image) - count(image) >= length - closed.ok(URL, **asking())["usage"]["prompt_tokens"] > 0


def test_a_note_stands_for_a_tools_images_that_are_too_many_damaged_or_not_allowed(closed):
    def prompt_for(*urls):
        messages = asking(data_url(png("red")))["messages"]
        for url in urls:
            call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
            messages.append({"role": "assistant", "tool_calls": [call]})
            messages.append({"role": "tool", "content": [{"type": "image_url", "image_url": {"url": url}}]})
        return closed.ok("/detokenize", tokens=closed.ok("/tokenize", messages=messages)["tokens"])["prompt"]

    blue = data_url(png("blue"))
    assert "left out" not in prompt_for(blue, blue, blue)
    before, after = prompt_for(blue, blue, blue, blue).split("the conversation has more images than this model takes")
    one = prompt_for().count("<image>")
    assert (before.count("<image>"), after.count("<image>")) == (one, 3 * one)
    for url in (data_url(b"<svg/>"), data_url(png("blue")[:60]), "file:///absent.png"):
        text = prompt_for(url, blue)
        assert (text.count("it could not be read"), text.count("<image>")) == (1, 2 * one)
