import pytest

from tercet.frontend.engine.handle import Engine
from tests.checkpoints import tiny_checkpoint
from tests.frontend.http.browser import chromium
from tests.frontend.http.processors import NAMES
from tests.frontend.http.servers import server_process, server_thread
from tests.helpers import wait_until


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")
    endpoint = f"ipc://{folder}/core"
    options = ["--served-model-name", "tiny", "alias", "--zmq", endpoint, "--enable-log-requests"]
    options += ["--max-num-seqs", "64", "--max-queued-requests", "1100", "--logits-processors", *NAMES]
    with server_process(folder / "log", tiny_checkpoint("llama"), *options) as caller:
        caller.endpoint = endpoint
        yield caller
        caller.idle()
    assert "Traceback" not in caller.log.read_text(), caller.log.read_text()


@pytest.fixture(scope="package")
def server_with(server):
    """Another server, with other options, on the same core."""
    return lambda **options: server_thread(Engine.connect(server.endpoint), **options)


@pytest.fixture(scope="package")
def sdk(server):
    with server.sdk() as client:
        yield client


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as opened:
        yield opened


@pytest.fixture
def tab(browser):
    browser.events.clear()
    yield browser
    thrown = [event for event in browser.events if event["method"] == "Runtime.exceptionThrown"]
    browser.run("Storage.prototype.setItem = () => {}; try { sessionStorage.clear() } catch {}")  # for the next test
    browser.call("Page.navigate", url="about:blank")  # or the page would go on polling
    wait_until(lambda: browser.run("location.href") == "about:blank")
    assert not thrown
