"""Real calls, on loopback only."""

import asyncio
import json
import re
import socket
import time
from ipaddress import ip_address

import httpx
import numpy as np
import psutil
import pytest

from loadtest.webrtc_caller import WebRTCCall
from meanvc_service.webrtc.offer import vetted
from tests.harness import eventually
from tests.support import decibels, lag_ms, median_pitch, resampled

pytestmark = pytest.mark.anyio
SDP = {"Content-Type": "application/sdp"}


@pytest.fixture
async def http(server):
    async with httpx.AsyncClient(base_url=server.url) as client:
        yield client


@pytest.fixture
async def offer(http):
    async with WebRTCCall(http) as call:
        return await call.offer()


def post(server, offer, headers=SDP, voice="lark"):
    return server.http.post("/v1/webrtc", params={"voice": voice}, content=offer, headers=headers)


async def talk(call, speech):
    """What comes back, at 16 kHz and with the lag that the call states taken out."""
    rate, started = call.peer.codec.rate, time.monotonic()
    speaking = asyncio.create_task(call.speak(resampled(speech, rate).astype("f"), started))
    frames = [frame async for frame, _ in call.listen(len(speech) // 320, started)]
    await speaking
    return resampled(np.concatenate(frames), 16000, rate)[round(call.lag_seconds * 16000) :]


def udp_addresses(server):
    return [
        connection.laddr for connection in psutil.Process(server.process.pid).net_connections("udp")
    ]


@pytest.mark.parametrize(
    ("codec", "profile"), [("opus", "fast"), ("pcmu", "relaxed"), ("pcma", "fast")]
)
async def test_speech_comes_back_converted_in_continuous_packets(
    server, http, speech, codec, profile
):
    async with WebRTCCall(http, codec) as call:
        packets, pass_on = [], call.peer.on_packet
        call.peer.on_packet = lambda packet: (packets.append(packet), pass_on(packet))
        await call.connect(voice="lark", profile=profile)
        assert (call.ready["type"], call.ready["encoding"]) == ("ready", codec)
        assert [address.ip for address in udp_addresses(server)] == ["127.0.0.1"]
        converted = await talk(call, speech[:64000])
        assert server.metric("open_streams") == 1
    assert abs(lag_ms(speech[: len(converted)], converted)) <= 6
    assert median_pitch(converted) == pytest.approx(245, rel=0.1)
    assert set(np.diff([p.timestamp for p in packets]) % 2**32) == {call.peer.codec.rate // 50}
    assert (server.metric("open_streams"), udp_addresses(server)) == (0, [])
    assert server.http.delete(call.location).status_code == 404


async def test_lost_empty_and_corrupt_packets_keep_the_call_aligned(http, speech):
    async with WebRTCCall(http) as call:
        await call.connect(voice="lark")
        encode, spoiled = call.peer.codec.encode, {20: b"", 30: b"\xff\xff\xff", 31: b""}
        numbers = iter(range(999))
        call.peer.codec.encode = lambda frame: spoiled.get(next(numbers), encode(frame))
        converted = await talk(call, speech[:48000])
    assert abs(lag_ms(speech[16000 : len(converted)], converted[16000:])) <= 6
    assert decibels(converted[16000:]) == pytest.approx(decibels(speech[16000:48000]), abs=3)


async def test_the_data_channel_takes_the_same_control_messages(server, http, speech):
    async with WebRTCCall(http) as call:
        await call.connect(voice="lark")
        call.channel.send(json.dumps({"type": "update", "voice": "cedar"}))
        assert median_pitch(await talk(call, speech[:32000])) == pytest.approx(112, rel=0.2)
        call.channel.send('{"type": "finish"}')
        done = await call.messages.get()
        assert (done["type"], done["samples"] >= 96000) == ("done", True)
    async with WebRTCCall(http) as call:
        await call.connect(voice="lark")
        call.channel.send("{")
        assert (await call.messages.get())["code"] == "bad_request"


async def test_keepalives_hold_a_call_and_a_dead_server_is_noticed(start_server, speech):
    server = start_server(idle_seconds=1)
    async with httpx.AsyncClient(base_url=server.url) as http, WebRTCCall(http) as call:
        await call.connect(voice="lark")
        for _ in range(15):
            call.channel.send('{"type": "keepalive"}')
            await asyncio.sleep(0.1)
        await talk(call, speech[:3200])
        server.process.kill()
        with pytest.raises(TimeoutError):
            _ = [frame async for frame in call.listen(500, time.monotonic())]
        assert call.peer.buffer.concealed_frames > 100


def twice(offer):
    return offer + offer[offer.index("m=audio") : offer.index("m=application")]


BAD_OFFERS = {
    "video": (lambda offer: offer.replace("m=audio", "m=video"), "no video"),
    "two tracks": (twice, "exactly one"),
    "one way": (lambda offer: offer.replace("a=sendrecv", "a=sendonly"), "sendrecv"),
    "other codec": (lambda offer: offer.replace("opus/48000/2", "speex/16000"), "Opus"),
    "unbundled": (lambda offer: re.sub("a=group.*\n", "", offer), "BUNDLE"),
    "no credentials": (lambda offer: re.sub("a=ice-pwd.*\n", "", offer), "cannot be answered"),
    "broken": (lambda offer: offer.replace("m=audio", "m="), "not a valid SDP"),
    "not SDP": (lambda _: "hello", "nothing"),
}


@pytest.mark.parametrize(("spoil", "words"), BAD_OFFERS.values(), ids=BAD_OFFERS)
async def test_a_bad_offer_is_explained(server, offer, spoil, words):
    reply = post(server, spoil(offer))
    assert reply.status_code == 422
    assert words in reply.json()["detail"]
    assert (server.metric("open_streams"), udp_addresses(server)) == (0, [])


async def test_other_refusals(server, offer):
    assert post(server, offer, voice="nobody").status_code == 404
    assert post(server, offer, headers={}).status_code == 422
    assert post(server, offer + "a=x\r\n" * 20000).status_code == 413


async def test_candidates_are_filtered_and_capped(offer):
    """Only text is checked here: nothing is sent anywhere."""
    claimed = [("abc.local", 5000), ("192.0.2.9", 5000), ("192.0.2.1", 53)]
    claimed += [("192.0.2.1", port) for port in range(6000, 6020)]
    lines = "".join(f"a=candidate:1 1 udp 1 {ip} {port} typ host\r\n" for ip, port in claimed)
    result = vetted(re.sub("a=candidate.*\n", lines, offer), ip_address("192.0.2.1").__eq__)
    assert re.findall(r"udp 1 (\S+) (\d+)", result) == [("192.0.2.1", f"600{n}") for n in range(8)]


async def test_a_caller_whose_candidates_are_all_names_still_connects(http):
    async with WebRTCCall(http) as call:
        plain = call.offer

        async def disguised():
            return re.sub(r"(a=candidate.*)127\.0\.0\.1", r"\1name.invalid", await plain())

        call.offer = disguised
        await call.connect(voice="lark")
        assert call.ready["type"] == "ready"


async def test_ports_addresses_and_a_peer_that_never_connects(start_server, offer):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = start_server(
        webrtc_ports=f"{port}-{port}", webrtc_public_address="127.0.0.9", idle_seconds=2
    )
    silent = re.sub("a=candidate.*\n", "", offer)
    assert f"127.0.0.9 {port} typ host" in post(server, silent).text
    assert udp_addresses(server) == [("127.0.0.1", port)]
    assert post(server, silent).json()["code"] == "full"
    eventually(lambda: (server.metric("open_streams"), udp_addresses(server)) == (0, []))


async def test_calls_leave_no_threads_sockets_or_memory_behind(start_server, speech):
    server = start_server(max_streams=200)  # a slow machine would not admit ten calls
    gateway = psutil.Process(server.process.pid)

    async def calls(count):
        async def one(http):
            async with WebRTCCall(http) as call:
                await call.connect(voice="lark")
                await talk(call, speech[:960])

        async with httpx.AsyncClient(base_url=server.url) as http:
            for _ in range(count // 10):
                await asyncio.gather(*(one(http) for _ in range(10)))
        await asyncio.sleep(0.2)
        return gateway.num_threads(), gateway.num_fds(), gateway.memory_info().rss

    before, after = await calls(20), await calls(200)
    assert after[:2] == before[:2]
    assert after[2] - before[2] < 15_000_000
