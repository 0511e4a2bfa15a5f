"""Web pages of other origins are refused; programs and proxies are not."""

import grpc
import pytest

from harness.refusals import failure
from harness.server import TIMEOUT, Router, request, route
from harness.web import COMPLETIONS, call, send

BODY = {"prompt": "a", "max_tokens": 1}
PAGE = "https://chat.example"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type",
}


def reply_to(router, headers, body=BODY, method=None):
    with send(router, COMPLETIONS, body, headers, method) as connection:
        response = connection.getresponse()
        response.read()
        return response


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"Origin": PAGE, "Content-Type": "text/plain"}, "--allowed-origins"),
        ({"Origin": "null"}, "--allowed-origins"),
        ({"Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-site"}, "--allowed-origins"),
        ({"Host": "rebound.example:8000"}, "--allowed-hosts"),
        ({"Host": "localhost.rebound.example"}, "--allowed-hosts"),
        ({"Host": "127.0.0.1.rebound.example"}, "--allowed-hosts"),
        # A page can set a proxy's field, but cannot hide its origin.
        (
            {"Host": "rebound.example", "Origin": "http://rebound.example", "X-Real-IP": "::1"},
            "--allowed-origins",
        ),
    ],
)
def test_a_foreign_page_is_refused(tiny_server, headers, flag):
    before = tiny_server.status().prompt_tokens
    for path, body in [(COMPLETIONS, BODY), ("/v1/models", None)]:
        assert flag in call(tiny_server, path, body, 403, headers)["error"]["message"]
    preflight = reply_to(tiny_server, headers | PREFLIGHT, None, "OPTIONS")
    assert preflight.status == 403 and "Access-Control-Allow-Origin" not in preflight.headers
    assert tiny_server.status().prompt_tokens == before


def test_a_rebound_page_cannot_pass_for_a_proxy(tiny_server):
    proxy = {"Host": "llm.example", "X-Forwarded-For": "192.0.2.1"}
    call(tiny_server, "/v1/models", headers=proxy)
    call(tiny_server, "/v1/models", status=403, headers=proxy | {"Accept-Language": "en"})


def test_a_foreign_page_is_refused_over_grpc(tiny_server):
    call = tiny_server.stub.Generate.future(request("a"), TIMEOUT, [("origin", PAGE)])
    assert call.code() == grpc.StatusCode.PERMISSION_DENIED


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "LOCALHOST:8000"},
        {"Host": "[::1]:8000"},
        {"Host": "host.docker.internal:8000"},
        {"Host": "tandem"},
        {"Host": "tandem.models.svc.cluster.local.:8000"},
        {"Host": "llm.example", "X-Forwarded-For": "192.0.2.1"},
        {"Host": "llm.example", "Forwarded": "for=192.0.2.1"},
        {"Host": "localhost:8080", "Origin": "http://localhost:8080"},
        {"Origin": PAGE, "Sec-Fetch-Site": "same-origin"},
    ],
)
def test_programs_proxies_and_pages_of_the_same_origin_are_served(tiny_server, headers):
    assert reply_to(tiny_server, headers).status == 200


def test_named_pages_and_hosts_are_served(tiny_model, tiny_server):
    flags = ["--allowed-origins", "HTTPS://Chat.Example:443/,http://localhost:3000"]
    flags += ["--allowed-hosts", "llm.example"]
    with route(tiny_model, [tiny_server.worker], *flags) as router:
        for origin in (PAGE, "http://localhost:3000"):
            preflight = reply_to(router, {"Origin": origin, **PREFLIGHT}, None, "OPTIONS")
            assert preflight.status == 204
            assert preflight.headers["Access-Control-Allow-Origin"] == origin
            assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,content-type"
            for fields, status in [({}, 200), ({"stream": True}, 200), ({"n": 0}, 400)]:
                reply = reply_to(router, {"Origin": origin}, BODY | fields)
                assert reply.status == status
                assert reply.headers["Access-Control-Allow-Origin"] == origin
        for origin in ("http://chat.example", PAGE + ".other.example", "http://localhost:3001"):
            assert reply_to(router, {"Origin": origin}).status == 403
        assert reply_to(router, {"Host": "llm.example:443"}).status == 200
        assert reply_to(router, {"Host": "other.example"}).status == 403


def test_with_keys_a_preflight_needs_none_and_any_host_is_served(tiny_model, tiny_server, tmp_path):
    (tmp_path / "keys").write_text("key")
    flags = ["--allowed-origins", "*", "--api-keys-file", tmp_path / "keys"]
    with Router(tiny_model, [tiny_server.worker], *flags) as router:
        headers = {"Origin": PAGE, "Host": "llm.example"}
        assert reply_to(router, headers | PREFLIGHT, None, "OPTIONS").status == 204
        assert reply_to(router, headers).status == 401
        assert reply_to(router, headers | {"Authorization": "Bearer key"}).status == 200


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--allowed-origins", "chat.example"),
        ("--allowed-origins", "https://chat.example/app"),
        ("--allowed-origins", "https://*.example"),
        ("--allowed-hosts", "https://llm.example"),
    ],
)
def test_a_name_that_could_never_match(tiny_model, flag, value):
    message = failure("tandem-router", tiny_model, "--workers", "127.0.0.1:1", flag, value)
    assert f'{flag} has "{value}"' in message
