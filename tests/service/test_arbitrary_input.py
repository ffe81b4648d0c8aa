"""Whatever a client sends: no fault in the server, no hang, and nothing left held."""

import json

import psutil
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.harness import RedisServer, Server, eventually

schemathesis.serializer.alias("application/sdp", "text/plain")

KEY = "arbitrary-0123456789"
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=9),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)
sound = st.integers(0, 9000).map(lambda size: (bytes(range(64)) * 141)[:size])
valid_control = st.one_of(
    st.fixed_dictionaries({"type": st.just("flush")}, optional={"id": st.integers(0, 9)}),
    st.just({"type": "keepalive"}),
    st.fixed_dictionaries(
        {"type": st.just("update")},
        optional={"voice": st.sampled_from(["lark", "flint"]), "pitch": st.floats(-24, 24)},
    ),
)
any_control = st.fixed_dictionaries(
    {"type": st.sampled_from(["update", "flush", "keepalive", "finish"]) | json_values},
    optional=dict.fromkeys(["voice", "pitch", "id"], json_values),
)
formats = st.fixed_dictionaries(
    {
        "sample_rate": st.integers(8000, 48000),
        "encoding": st.sampled_from(["pcm_s16le", "mulaw", "alaw"]),
        "channels": st.integers(1, 3),
        "profile": st.sampled_from(["fast", "relaxed"]),
    }
)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arbitrary")
    options = {"api_keys": KEY, "tenant_max_requests_per_second": 1e6, "max_delay_ms": 60000}
    with RedisServer(folder) as store, Server(folder, redis_url=store.url, **options) as server:
        gateway = psutil.Process(server.process.pid)
        descriptors = gateway.num_fds()
        yield server.acting_as(KEY)
        eventually(lambda: server.metric("open_streams") == server.metric("load_streams") == 0, 10)
        eventually(lambda: gateway.num_fds() <= descriptors + 5, 10)
        assert len(server.logged("start")) == len(server.logged("usage"))
        assert server.metric("errors_total", code="internal") == 0
        assert server.metric("worker_restarts_total") == 0


@settings(max_examples=60)
@given(query=formats, messages=st.lists(sound | valid_control, max_size=12))
def test_any_valid_sequence_gets_every_sample_and_flush_back_in_order(target, query, messages):
    call, width = target.stream(*messages, **query), 1 + (query["encoding"] == "pcm_s16le")

    def marks(messages, kind, frame_bytes):
        """Where in the audio each flush falls, and where the audio ends."""
        size, found = 0, []
        for message in messages:
            if isinstance(message, bytes):
                size += len(message)
            elif message["type"] == kind:
                found.append((size // frame_bytes, message.get("id")))
        return found, size // frame_bytes

    sent = marks(messages, "flush", width * query["channels"])
    assert (marks(call.messages, "flushed", width), call.close_code) == (sent, 1000)


@settings(max_examples=150)
@given(
    encoding=st.sampled_from(["pcm_s16le", "pcm_f32le"]),
    messages=st.lists(
        sound | st.binary() | st.text() | any_control | json_values.map(json.dumps), max_size=6
    ),
)
def test_any_sequence_at_all_ends_in_done_or_an_explanation(target, encoding, messages):
    last = target.stream(*messages, encoding=encoding).messages[-1]
    assert last.get("code", last["type"]) in ("done", "bad_request", "bad_audio", "unknown_voice")


@given(messages=st.lists(sound | valid_control, max_size=6))
def test_a_client_may_vanish_at_any_point(target, messages):
    with target.connect() as connection:
        for message in messages:
            connection.send(message if isinstance(message, bytes) else json.dumps(message))
        connection.close_socket()
    eventually(lambda: target.metric("open_streams") == 0, 10)


@pytest.fixture(scope="module")
def operations(target):
    description = schemathesis.openapi.from_url(f"{target.url}/openapi.json")
    return [result.ok() for result in description.get_all_operations()]


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_the_api_keeps_to_its_description(target, operations, mode):
    checks = [
        not_a_server_error,
        status_code_conformance,
        content_type_conformance,
        response_schema_conformance,
    ]
    cases = [each.as_strategy(generation_mode=mode) for each in operations if "/v1/" in each.label]
    called = set()

    @settings(max_examples=200, suppress_health_check=list(HealthCheck))
    @given(st.one_of(cases))
    def call(case):
        called.add(case.operation.label)
        case.call_and_validate(headers=target.headers, timeout=30, checks=checks)

    call()
    assert len(called) >= len(cases) - 1  # one has no input to get wrong
