"""Tenants on two replicas that share a Redis: what each may see and use, and what is logged."""

import json
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from loadtest.webrtc_caller import WebRTCCall
from meanvc_core.errors import BadRequestError
from meanvc_service.access import tokens
from meanvc_service.access.keyring import Keyring
from meanvc_service.settings import Settings
from meanvc_service.upkeep import POLL_SECONDS
from tests.harness import FINISH, RedisServer, Server, eventually, read_to_end, receive
from tests.support import saved, silence

TENANTS = """
[acme]
keys = ["acme-0123456789abcdef"]

[rival]
keys = ["rival-0123456789abcdef"]

[small]
keys = ["small-0123456789abcdef"]
max_streams = 1
max_voices = 1
max_upload_mb = 1
max_uploads = 1

[slow]
keys = ["slow-0123456789abcdef"]
max_requests_per_second = 0.4
"""


def key(tenant):
    return f"{tenant}-0123456789abcdef"


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    (tenants := folder / "tenants.toml").write_text(TENANTS)
    with RedisServer(folder) as store:
        settings = {"redis_url": store.url, "tenants_file": tenants, "max_delay_ms": 60000}
        with Server(folder, **settings) as one, Server(folder, idle_seconds=3, **settings) as two:
            one.tenants = tenants
            yield one, two


@pytest.fixture
def acme(replicas):
    return replicas[0].acting_as(key("acme"))


@pytest.fixture
def rival(replicas):
    return replicas[0].acting_as(key("rival"))


@pytest.fixture(scope="module")
def clip(speech):
    return saved(speech[:80000])


def test_another_tenants_voice_is_like_one_that_never_was(acme, rival, clip):
    def answers(voice):
        replies = [
            rival.http.get(f"/v1/voices/{voice}"),
            rival.http.delete(f"/v1/voices/{voice}"),
            rival.http.get("/v1/voices", params={"after": voice}),
            rival.http.post("/v1/tokens", json={"voice": voice}),
            rival.convert(clip, voice=voice),
        ]
        streams = rival.stream(voice=voice), rival.stream({"type": "update", "voice": voice})
        said = [(r.status_code, r.text) for r in replies], [s.messages[-1] for s in streams]
        return repr(said).replace(voice, "ID")

    voice = acme.enrol(clip).json()["voice_id"]
    assert answers(voice) == answers("v" + "0" * 28)
    assert answers(voice).count("unknown_voice") == 6
    assert voice not in rival.http.get("/v1/voices").text
    assert acme.stream(voice=voice).close_code == 1000


def test_a_token_keeps_to_its_tenant_voice_and_time_on_any_replica(replicas, acme, rival, clip):
    voice, other = acme.enrol(clip).json()["voice_id"], replicas[1]

    def bearing(tenant, **wanted):
        return ["bearer", tenant.http.post("/v1/tokens", json=wanted).json()["token"]]

    def last(*messages, **query):
        said = other.stream(*messages, **query).messages[-1]
        return said.get("code", said["type"])

    tied, brief = bearing(acme, voice=voice), bearing(acme, expires_in=2)
    with other.connect(subprotocols=brief) as outliving:
        assert last(voice=voice, subprotocols=tied) == "done"
        assert last(voice="lark", subprotocols=tied) == "forbidden"
        change = {"type": "update", "voice": "lark"}
        assert last(change, voice=voice, subprotocols=tied) == "forbidden"
        assert last(subprotocols=["bearer", tied[1].replace(voice, "")]) == "unauthorised"
        assert last(voice=voice, subprotocols=bearing(rival)) == "unknown_voice"
        eventually(lambda: last(subprotocols=brief) == "unauthorised", 5)
        outliving.send(FINISH)
        assert read_to_end(outliving).close_code == 1000
    for misplaced in ({"params": {"voice": voice}}, {"data": {"voice": voice}}):
        assert acme.http.post("/v1/tokens", **misplaced).status_code == 422


def test_keys_rotate_under_an_open_stream_and_a_bad_file_changes_nothing(replicas, rival):
    server, new = replicas[0], replicas[0].acting_as(key("new"))

    def status(caller):
        return caller.http.get("/v1/models").status_code

    with rival.connect() as connection:
        receive(connection)
        server.tenants.write_text(TENANTS.replace(key("rival"), key("new")))
        eventually(lambda: status(new) == 200)
        assert status(rival) == 401
        server.tenants.write_text("")
        eventually(lambda: server.metric("keys_stale"))
        assert (status(new), status(server)) == (200, 401)
        connection.send(bytes(640))
        connection.send(FINISH)
        assert len(read_to_end(connection).data) == 640
    server.tenants.write_text(TENANTS)
    eventually(lambda: all(status(r.acting_as(key("rival"))) == 200 for r in replicas))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[a]\nkeys = ["SECRET"]\n[b]\nkeys = ["SECRET"]', "have the same key"),
        ('[a]\nkeys = "SECRET"', "keys = ["),
        ('[a]\nkeys = ["SECRET "]', "not plain ASCII"),
        ('[a]\nkeys = [""]', "empty"),
        ("[a]\nkeys = [SECRET]", "line 2"),
        ('[a]\nkeys = ["k"]\nmax_streams = 0', "max_streams"),
        ('[a]\nkeys = ["k"]\nSECRET = 1', "unknown setting"),
        ('["SECRET!"]\nkeys = ["k"]', "tenant's name"),
    ],
)
def test_a_mistake_in_the_file_is_named_and_no_key_is(tmp_path, text, cause):
    (path := tmp_path / "tenants.toml").write_text(text)
    with pytest.raises(BadRequestError) as raised:
        Keyring(Settings(tenants_file=path))
    assert cause in str(raised.value)
    assert "SECRET" not in str(raised.value)


def test_keys_come_from_the_environment_and_a_file_as_windows_saves_it(tmp_path):
    (path := tmp_path / "tenants.toml").write_bytes(b'\xef\xbb\xbf[acme]\r\nkeys = ["filed"]\r\n')
    keyring = Keyring(Settings(tenants_file=path, api_keys="bare, acme:a:b"))
    owners = [keyring.with_key(each).tenant.name for each in (b"filed", b"bare", b"a:b")]
    assert owners == ["acme", "default", "acme"]
    assert keyring.with_key(b"") is keyring.with_key(b"acme:a:b") is None
    assert keyring.with_token(tokens.issue(b"", tokens.Claims(9, "")), now=0) is None


def test_each_limit_refuses_one_tenant_and_no_other(replicas, acme, clip):
    small, slow = (replicas[0].acting_as(key(name)) for name in ("small", "slow"))
    with small.connect() as first:
        receive(first)
        (error,), close_code = small.stream()
        assert (error["code"], error["retry_after_ms"], close_code) == ("rate_limited", 1000, 1013)
        assert acme.stream().close_code == 1000
    assert [small.enrol(clip).status_code for _ in range(2)] == [201, 409]
    large = saved(silence(40))
    assert (small.convert(large).status_code, acme.convert(large).status_code) == (413, 200)
    replies = [slow.http.get("/v1/models") for _ in range(5)]
    assert (replies[0].status_code, replies[-1].status_code) == (200, 429)
    assert replies[-1].headers["retry-after"] == "1"
    assert acme.http.get("/v1/models").status_code == 200


def test_an_upload_that_stalls_holds_its_place_only_for_a_while(replicas, clip):
    small = replicas[1].acting_as(key("small"))
    with socket.create_connection(("127.0.0.1", httpx.URL(small.url).port)) as stalled:
        stalled.sendall(
            f"POST /v1/convert HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key('small')}\r\n"
            "Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 9999\r\n\r\n".encode()
        )
        eventually(lambda: small.convert(clip).status_code == 429)
        assert stalled.recv(999).startswith(b"HTTP/1.1 408")
    assert small.convert(clip).status_code == 200


def test_input_past_a_limit_is_refused_under_a_cap_on_memory(start_server):
    server = start_server(max_file_seconds=20)
    server.convert(saved(silence(1))).raise_for_status()
    gateway = psutil.Process(server.process.pid)
    gateway.rlimit(resource.RLIMIT_DATA, [gateway.memory_info().data + (150 << 20)] * 2)
    hour = saved(silence(120), "flac", "flac") * 30
    parts = {"files": [("audio", ("a", bytes(500_000)))] * 500}
    fields = {"files": [(f"f{n}", (None, "x" * 500_000)) for n in range(500)]}
    replies = [
        server.convert(hour),
        server.enrol(hour),
        server.http.post("/v1/convert", **parts),
        server.http.post("/v1/convert", **fields),
        server.http.post("/v1/tokens", content=iter([bytes(1 << 16)] * 99)),
    ]
    assert [reply.status_code for reply in replies] == [413, 413, 400, 400, 413]
    assert server.stream(bytes(2 << 20)).close_code == 1009
    assert server.stream(bytes(640)).close_code == 1000


def test_deleting_a_voice_ends_its_streams_on_every_replica(replicas, acme, clip):
    voice, far = acme.enrol(clip).json()["voice_id"], replicas[1].acting_as(key("acme"))
    with acme.connect(voice=voice) as near, far.connect() as changed, acme.connect() as other:
        changed.send(json.dumps({"type": "update", "voice": voice}))
        changed.send('{"type": "flush"}')
        assert [receive(changed)["type"] for _ in range(2)] == ["ready", "flushed"]
        receive(near)
        assert acme.http.delete(f"/v1/voices/{voice}").status_code == 204
        for connection in (near, changed):
            assert read_to_end(connection).messages[-1]["code"] == "voice_deleted"
        other.send(FINISH)
        assert read_to_end(other).close_code == 1000
    assert far.stream(voice=voice).messages[0]["code"] == "unknown_voice"


@pytest.mark.anyio
async def test_any_replica_ends_a_call_for_its_tenant_alone(replicas, acme):
    near, far = replicas
    async with (
        httpx.AsyncClient(base_url=acme.url, headers=acme.headers) as http,
        WebRTCCall(http) as call,
    ):
        await call.connect(voice="lark")
        for replica in replicas:
            assert replica.acting_as(key("rival")).http.delete(call.location).status_code == 404
        assert far.http.delete(call.location + "0").status_code == 404
        as_token = ["bearer", call.location.rpartition("/")[2]]
        assert far.stream(subprotocols=as_token).messages[0]["code"] == "unauthorised"
        assert near.metric("open_streams") == 1
        assert far.http.delete(call.location).status_code == 204
        eventually(lambda: near.metric("open_streams") == 0, 5)
    (record,) = [r for r in near.logged("usage") if r["stream_id"] == call.ready["stream_id"]]
    assert (record["channel"], record["outcome"]) == ("webrtc", "ok")


def test_a_tenant_that_signs_a_hang_up_ends_nothing_of_anothers(replicas, acme, clip):
    voice = acme.enrol(clip).json()["voice_id"]
    with acme.connect(voice=voice) as connection:
        for name in (voice, "lark", receive(connection)["stream_id"]):
            forged = tokens.sign(f"c1.elsewhere.{name}", key("rival").encode())
            replicas[1].http.delete(f"/v1/webrtc/{forged}")
        time.sleep(2 * POLL_SECONDS)
        connection.send(FINISH)
        assert read_to_end(connection).close_code == 1000


def test_one_tenants_long_files_do_not_hold_up_anothers(acme, rival, clip):
    long, started = saved(silence(150), "flac", "flac"), len(acme.logged("start"))
    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(rival.convert, long) for _ in range(3)]
        eventually(lambda: len(acme.logged("start")) == started + 3)
        assert acme.convert(clip).status_code == 200
        assert not any(each.done() for each in waiting)


def test_a_file_is_not_returned_in_a_voice_that_was_deleted_meanwhile(acme, clip):
    voice, started = acme.enrol(clip).json()["voice_id"], len(acme.logged("start"))
    with ThreadPoolExecutor() as threads:
        converting = threads.submit(acme.convert, saved(silence(55)), voice=voice)
        eventually(lambda: len(acme.logged("start")) > started)
        acme.http.delete(f"/v1/voices/{voice}")
    assert converting.result().status_code == 410
    assert [acme.logged("usage")[-1][field] for field in ("seconds", "outcome")] == [
        0,
        "voice_deleted",
    ]


def test_odd_but_honest_requests_are_no_fault_of_the_server(acme):
    json_body = {"Content-Type": "application/json"}
    reply = acme.http.post("/v1/tokens", content=b'{"voice": "\\ud800"}', headers=json_body)
    assert (reply.status_code, acme.http.get("/v1/voices/").status_code) == (404, 404)
    before = acme.metric("errors_total", code="bad_request")
    with socket.create_connection(("127.0.0.1", httpx.URL(acme.url).port)) as cut_off:
        cut_off.sendall(
            f"POST /v1/webrtc?voice=lark HTTP/1.1\r\nAuthorization: Bearer {key('acme')}\r\n"
            "Host: x\r\nContent-Type: application/sdp\r\nContent-Length: 99\r\n\r\nv=0".encode()
        )
    eventually(lambda: acme.metric("errors_total", code="bad_request") > before, 5)


def test_each_stream_and_file_leaves_one_usage_record(acme, clip):
    def usage(stream_id):
        found = eventually(lambda: [r for r in acme.logged("usage") if r["stream_id"] == stream_id])
        fields = "tenant", "model", "channel", "seconds", "outcome"
        return [tuple(record[field] for field in fields) for record in found]

    finished = acme.stream(bytes(12000), sample_rate=8000).messages[0]["stream_id"]
    assert usage(finished) == [("acme", "meanvc-base", "websocket", 0.75, "ok")]
    assert usage(acme.stream("{").messages[0]["stream_id"])[0][3:] == (0, "bad_request")
    assert usage(acme.convert(clip).headers["stream-id"])[0][2:] == ("file", 5, "ok")
    with acme.connect() as dropped:
        stream_id = receive(dropped)["stream_id"]
        dropped.send(bytes(32000))
        dropped.send('{"type": "flush"}')
        while isinstance(receive(dropped), bytes):
            pass
        dropped.close_socket()
    assert usage(stream_id)[0][3:] == (1, "ok")


def test_logs_and_metrics_hold_no_secret_and_a_call_touches_no_disk(acme, clip):
    voice = acme.enrol(clip, name="Private\nname").json()["voice_id"]
    token = acme.http.post("/v1/tokens").json()["token"]
    acme.http.get("/v1/voices", headers={"Authorization": f"Bearer {key('wrong')}"})
    acme.http.get(f"/v1/voices/{token}")
    with acme.connect(voice=voice, subprotocols=["bearer", token]) as connection:
        connection.send(clip[44:])
        receive(connection), receive(connection)
        processes = [psutil.Process(acme.process.pid), *acme.workers]
        writable = {f.path for p in processes for f in p.open_files() if f.mode != "r"}
        assert writable == {str(acme.log)}
        assert {p.rlimit(resource.RLIMIT_CORE) for p in processes} == {(0, 0)}
    time.sleep(0.1)
    log, metrics = acme.log.read_text(), acme.http.get("/metrics").text
    assert not any(secret in log for secret in ("0123456789abcdef", token, "Private"))
    assert not any(name in metrics for name in ("acme", voice, "lark", "Private"))
    assert max(map(len, log.splitlines())) < 400
