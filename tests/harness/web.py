"""Calls of a router's HTTP API. A body is bytes, or a value to send as JSON."""

import http.client
import json
from contextlib import closing

import pytest

from harness.server import TIMEOUT

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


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


def named_events(router, path, body):
    """The events of a stream in which each is named by its type."""
    with send(router, path, {**body, "stream": True}) as connection:
        *texts, rest = connection.getresponse().read().split(b"\n\n")
    assert rest == b""
    events = []
    for text in texts:
        name, data = text.split(b"\n")
        events.append(strict_json(data.removeprefix(b"data: ")))
        assert name.decode() == f"event: {events[-1]['type']}"
    return events
