import subprocess

import pytest
from pydantic import ValidationError

from meanvc_service.settings import Settings
from tests.harness import MEANVC, receive


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.test"])
def test_listening_beyond_loopback_needs_keys(host):
    with pytest.raises(ValidationError, match="MEANVC_API_KEYS"):
        Settings(host=host, api_keys=" , ")
    assert Settings(host=host, api_keys="secret").host == host


def test_the_default_is_loopback():
    assert (Settings().host, Settings().port) == ("127.0.0.1", 8000)


def test_a_port_in_use_is_explained(server):
    command = [*MEANVC, "serve", "--port", server.url.rsplit(":", 1)[1]]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Cannot listen on 127.0.0.1")


def test_keys_guard_the_api_but_not_the_probes(start_server):
    server = start_server(api_keys="first, second")
    for key, allowed in [("first", True), ("second", True), ("firs", False), ("é", False)]:
        reply = server.http.get("/v1/voices", headers={"Authorization": f"Bearer {key}".encode()})
        assert reply.status_code == (200 if allowed else 401)
    assert server.convert(b"audio").status_code == 401
    assert server.stream(headers={"Authorization": "Bearer second"}).close_code == 1000
    (error,), close_code = server.stream()
    assert (error["code"], close_code) == ("unauthorised", 1008)
    for path in ("/healthz", "/readyz", "/metrics", "/docs", "/openapi.json"):
        assert server.http.get(path).status_code == 200


def test_without_keys_other_web_pages_are_kept_out(server):
    foreign = {"Origin": "https://example.test"}
    assert server.http.get("/v1/voices", headers=foreign).status_code == 403
    assert server.http.get("/v1/voices", headers={"Host": "example.test"}).status_code == 403
    assert server.stream(headers=foreign).messages[0]["code"] == "forbidden"
    assert server.http.get("/v1/voices", headers={"Origin": server.url}).status_code == 200


def test_a_token_opens_streams_and_nothing_else(start_server):
    server = start_server(api_keys="first,second")
    token = server.http.post("/v1/tokens", headers={"Authorization": "Bearer second"}).json()[
        "token"
    ]
    with server.connect(subprotocols=["bearer", token]) as connection:
        assert (connection.subprotocol, receive(connection)["type"]) == ("bearer", "ready")
    with server.connect(subprotocols=["bearer", token + "0"]) as connection:
        assert (connection.subprotocol, receive(connection)["code"]) == ("bearer", "unauthorised")
    bearer = {"Authorization": f"Bearer {token}"}
    assert server.http.post("/v1/webrtc?voice=lark", headers=bearer).status_code == 422
    assert server.http.post("/v1/tokens", headers=bearer).status_code == 401
    assert server.http.get("/v1/voices", headers=bearer).status_code == 401


def test_listed_origins_may_call(start_server):
    server, page = start_server(cors_origins="http://meet.test"), {"Origin": "http://meet.test"}
    reply = server.http.get("/v1/voices", headers=page)
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
        200,
        page["Origin"],
    )
    assert server.http.get("/v1/voices", headers={"Origin": "http://x.test"}).status_code == 403
