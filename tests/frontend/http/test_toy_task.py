"""A task that is added as the docs say, by a responder and a row, is served and runs in a batch."""

import runpy

from msgspec import Struct

from tercet import SamplingParams
from tercet.frontend.api.fields import read_body
from tercet.frontend.api.responder import Endpoint, Responder
from tercet.frontend.engine.task import Submit
from tercet.frontend.http import app, route_table
from tercet.frontend.tasks.table import ENDPOINTS
from tests.frontend.command_line import read_records, write_lines
from tests.frontend.http.servers import server_thread
from tests.frontend.scripted import scripted_engine


class ShoutBody(Struct):
    text: str
    model: str = ""


class ShoutResponder(Responder):
    def __init__(self, model, fields):
        body = read_body(fields, ShoutBody)
        self._request = model.engine.prepare(body.text, SamplingParams(), lora_request=model.adapter(body.model))

    def task(self):
        (output,) = yield Submit([self._request])
        return output.outputs[0].text.upper()

    def response(self, result):
        return {"shout": result}


def test_a_row_of_the_table_is_a_route_and_a_batchs_url(no_model, monkeypatch):
    monkeypatch.setitem(ENDPOINTS, "shout", Endpoint(["/v1/shout"], "Shout", ShoutResponder, ShoutBody))
    monkeypatch.setattr(app, "ROUTES", runpy.run_path(route_table.__file__)["ROUTES"])  # as if it had been there
    no_model.engine, core = scripted_engine()

    def echo(request):
        core.emit(request.prompt_token_ids, request=request.id)
        core.finish(request=request.id)

    core.on_submit = echo
    write_lines("in", {"url": "/v1/shout", "body": {"text": "cat"}})
    assert no_model("batch", "m", "-i", "in", "-o", "out", "--format", "flat") == 0, no_model.err
    assert read_records()["1"]["shout"] == "CAT"
    with server_thread(no_model.engine) as server:
        assert server.ok("/v1/shout", text="cat") == {"shout": "CAT"}
        assert "temperature" in server.refusal("/v1/shout", text="cat", temperature=0.5)
        assert "no model 'other'" in server.refusal("/v1/shout", 404, text="cat", model="other")
