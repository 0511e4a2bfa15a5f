"""Calls of a router's HTTP API. A body is bytes, or a value to send as JSON."""

import http.client
import json
from contextlib import closing

import pytest

from harness.server import TIMEOUT

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


def send(router, path, body=None, headers=None, method=None):
    connection = http.client.HTTPConnection(router.url.removeprefix("http://"), timeout=TIMEOUT)
    data = body if isinstance(body, bytes) else body and json.dumps(body)
    connection.request(method or ("POST" if body else "GET"), path, data, headers or {})
    return closing(connection)


def strict_json(data):
    return json.loads(data.decode(), parse_constant=pytest.fail)


def call(router, path, body=None, status=200, headers=None):
    with send(router, path, body, headers) as connection:
        response = connection.getresponse()
        reply = strict_json(response.read())
    assert response.status == status, reply
    return reply


def stream(router, path, body):
    """The choice in each chunk."""
    with send(router, path, {**body, "stream": True}) as connection:
        *events, done, rest = connection.getresponse().read().split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return [strict_json(event.removeprefix(b"data: "))["choices"][0] for event in events]
