"""Full servers, unruly clients, and shutdown."""

import numpy as np
import psutil
import pytest
from websockets.frames import Frame, Opcode

from meanvc_core.audio import pcm
from tests.harness import FINISH, eventually, pieces, read_to_end, receive, speak
from tests.support import decibels


def test_a_stream_past_capacity_is_refused_until_one_leaves(start_server):
    server = start_server(max_streams=2)
    with server.connect() as first, server.connect() as second:
        assert receive(first)["type"] == receive(second)["type"] == "ready"
        with server.connect() as third:
            assert third.response.headers["Retry-After"] == "1"
            (error,), close_code = read_to_end(third)
        assert (error["code"], error["retry_after_ms"], close_code) == ("full", 1000, 1013)
        assert server.metric("refusals_total", reason="full") == 1
        second.close_socket()  # gone without a goodbye
        eventually(lambda: server.metric("open_streams") == 1)
        assert server.stream(bytes(640)).close_code == 1000


def test_a_fast_sender_loses_nothing(start_server, speech):
    data = pcm.encode(np.tile(speech, 6), "pcm_s16le")
    call = start_server(max_delay_ms=500).stream(*pieces(data, 100_000))
    assert (len(call.data), call.of_type("gap")) == (len(data), [])
    assert decibels(call.samples()[-len(speech) :]) > -35


def test_a_client_that_never_reads_is_held_back_and_then_let_go(start_server):
    server = start_server(idle_seconds=2)
    gateway = psutil.Process(server.process.pid)
    before = gateway.memory_info().rss, gateway.num_fds()
    frame = Frame(Opcode.BINARY, bytes(100_000)).serialize(mask=True)
    with server.connect(max_queue=1, sample_rate=48000, encoding="pcm_f32le") as connection:
        with pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(7000):  # an hour
                connection.socket.sendall(frame)
                assert gateway.memory_info().rss - before[0] < 40_000_000
        assert server.metric("open_streams") == 0
        eventually(lambda: gateway.num_fds() <= before[1] + 1)
        read_to_end(connection)


def test_an_idle_stream_ends_unless_kept_alive(start_server):
    with start_server(idle_seconds=1).connect() as connection:
        speak(connection, ['{"type": "keepalive"}'] * 75)
        connection.send('{"type": "flush"}')
        call = read_to_end(connection)
    assert [message["type"] for message in call.messages] == ["ready", "flushed", "error"]
    assert (call.messages[-1]["code"], call.close_code) == ("idle", 4408)


def test_shutdown_lets_open_streams_finish(start_server):
    server = start_server(drain_seconds=20)
    with server.connect() as connection:
        receive(connection)
        server.process.terminate()
        assert receive(connection) == {"type": "draining", "deadline_ms": 20000}
        assert server.http.get("/readyz").status_code == 503
        assert server.stream().close_code == 1012
        speak(connection, [bytes(640), FINISH])
        assert len(read_to_end(connection).data) == 640
    assert server.process.wait(10) == 0


def test_streams_that_outstay_the_drain_are_closed(start_server):
    server = start_server(drain_seconds=0.2)
    with server.connect() as connection:
        receive(connection)
        server.process.terminate()
        assert read_to_end(connection).close_code == 1012
