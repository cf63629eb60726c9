"""No web page can drive a server that has no key."""

import pytest

from tercet.frontend.http.origins import OriginGuard
from tercet.frontend.http.server_config import ServerConfig


def refusal(headers, address="127.0.0.1", **options):
    scope = {"headers": [(name.encode(), value.encode()) for name, value in headers.items()], "server": (address, 80)}
    return str(OriginGuard(ServerConfig(**options)).refusal(scope) or "")


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost.:8000", "127.0.0.2:1", "[::1]:8000", "a.localhost", "0.0.0.0"]
)
def test_loopback_names_are_answered(host):
    assert not refusal({"host": host, "origin": f"http://{host}"})


@pytest.mark.parametrize("host", ["a.example", "localhost.a.example", "127.0.0.1.a.example:80", "192.0.2.1", "[", ""])
def test_other_names_need_a_flag_a_key_or_an_open_address(host):
    headers = {"host": host}
    assert "--allowed-hosts" in refusal(headers)
    assert "--allowed-hosts" in refusal(headers, host="0.0.0.0", api_key=["key"], allowed_hosts=["b.example"])
    for options in ({"allowed_hosts": [host]}, {"allowed_hosts": ["*"]}, {"api_key": ["key"]}, {"host": "0.0.0.0"}):
        assert not refusal(headers, **options)
    assert not refusal(headers, "192.0.2.7", host="192.0.2.7")


@pytest.mark.parametrize(
    "origin", ["http://a.example", "null", "http://localhost:3000", "http://localhost:8000.a.example"]
)
def test_other_origins_need_a_flag_or_a_key(origin):
    headers = {"host": "localhost:8000", "origin": origin}
    assert "--allowed-origins" in refusal(headers) and "--allowed-origins" in refusal(headers, host="0.0.0.0")
    assert "--allowed-origins" in refusal(headers | {"sec-fetch-site": "same-site"})
    assert not refusal(headers | {"sec-fetch-site": "same-origin"})
    for options in ({"allowed_origins": [origin]}, {"allowed_origins": ["*"]}, {"api_key": ["key"]}):
        assert not refusal(headers, **options)


def test_the_server_refuses_before_it_acts(server):
    body = '{"prompt": "a", "max_tokens": 1}'
    for headers, status in (({}, 200), ({"Origin": "http://a.example"}, 403), ({"Host": "a.example"}, 403)):
        reply = server.request(
            "POST", "/v1/completions", content=body, headers={"Content-Type": "text/plain"} | headers
        )
        assert reply.status_code == status
