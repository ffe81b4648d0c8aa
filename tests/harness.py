"""Real servers on loopback, and a plain client for them."""

import copy
import ctypes
import fcntl
import json
import os
import re
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from websockets import ConnectionClosed
from websockets.sync.client import connect

from meanvc_core.audio import pcm
from tests.support import require

MEANVC = [sys.executable, "-m", "meanvc_service"]
FINISH = '{"type": "finish"}'


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Transcript(NamedTuple):
    messages: list  # bytes and dictionaries, in order
    close_code: int

    @property
    def data(self):
        return b"".join(message for message in self.messages if isinstance(message, bytes))

    def samples(self, encoding="pcm_s16le"):
        return pcm.PcmDecoder(encoding, 1)(self.data)

    def of_type(self, kind):
        return [m for m in self.messages if isinstance(m, dict) and m["type"] == kind]


def receive(connection):
    message = connection.recv(timeout=60)
    return message if isinstance(message, bytes) else json.loads(message)


def read_to_end(connection):
    messages = []
    with suppress(ConnectionClosed):
        while True:
            messages.append(receive(connection))
    return Transcript(messages, connection.close_code)


def speak(connection, messages):
    """At about the pace of 20 ms messages."""
    for message in messages:
        connection.send(message)
        time.sleep(0.02)


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


class Server:
    def __init__(self, folder, **settings):
        settings = {"port": 0, "data_dir": folder / "data", "drain_seconds": 5, **settings}
        environment = {f"MEANVC_{name.upper()}": str(value) for name, value in settings.items()}
        self.log = folder / f"{time.monotonic_ns()}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*MEANVC, "serve"], env=os.environ | environment, stderr=log
            )

    def __enter__(self):
        def address():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"Ready on (\S+)", self.log.read_text())

        self.url = eventually(address)[1]
        self.http = httpx.Client(base_url=self.url, timeout=60)
        self.headers, self._clients = None, [self.http]
        return self

    def __exit__(self, *_):
        self.stop()
        assert "Traceback" not in self.log.read_text()

    def stop(self):
        for client in self._clients:
            client.close()
        self.process.terminate()
        return self.process.wait(30)

    @property
    def workers(self):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if "meanvc_service.workers" in child.cmdline()]

    def logged(self, event):
        lines = map(json.loads, self.log.read_text().splitlines())
        return [line for line in lines if line["event"] == event]

    def acting_as(self, key):
        """The same server, with this key in every request."""
        other = copy.copy(self)
        other.headers = {"Authorization": f"Bearer {key}"}
        other.http = httpx.Client(base_url=self.url, timeout=60, headers=other.headers)
        self._clients.append(other.http)
        return other

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        (value,) = [s.value for s in samples if (s.name, s.labels) == (f"meanvc_{name}", labels)]
        return value

    def enrol(self, *files, embedding=None, **fields):
        uploads = [("files", (f"clip{index}", data)) for index, data in enumerate(files)]
        uploads += [("embedding", ("voice.npy", embedding))] if embedding else []
        form = {"name": "Test", "consent": "true", **fields}
        return self.http.post("/v1/voices", data=form, files=uploads)

    def convert(self, data, **fields):
        return self.http.post(
            "/v1/convert", data={"voice": "lark", **fields}, files={"audio": data}
        )

    def connect(self, headers=None, max_queue=None, subprotocols=None, **query):
        query = urlencode({"voice": "lark", "seed": 0, **query})
        url = f"ws{self.url.removeprefix('http')}/v1/stream?{query}"
        return connect(
            url,
            additional_headers=headers or self.headers,
            subprotocols=subprotocols,
            max_queue=max_queue,
            close_timeout=1,
        )

    def stream(self, *messages, **query):
        """Send these and `finish`, and read until the server closes."""
        with self.connect(**query) as connection:
            with suppress(ConnectionClosed):
                for message in (*messages, FINISH):
                    connection.send(json.dumps(message) if isinstance(message, dict) else message)
            return read_to_end(connection)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class RedisServer:
    def __init__(self, folder):
        self.port, self.folder = free_port(), folder
        self.url = f"redis://127.0.0.1:{self.port}"

    def __enter__(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--appendonly", "yes"]
        self.process = subprocess.Popen(
            ["redis-server", *options], cwd=self.folder, stdout=subprocess.PIPE, text=True
        )
        assert any("Ready to accept" in line for line in self.process.stdout)
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.terminate()
            self.process.communicate()


@contextmanager
def own_network():
    """This thread, and the processes that it starts, see only a loopback interface of their own."""
    libc, new_network = ctypes.CDLL(None), 0x40000000
    require(sys.platform == "linux", "network namespaces need Linux")
    with Path("/proc/thread-self/ns/net").open() as home:
        require(libc.unshare(new_network) == 0, "making a network namespace needs root")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # bring it up
            yield
        finally:
            assert libc.setns(home.fileno(), new_network) == 0


class Balancer:
    """Sends each new connection to `target`, as a load balancer would."""

    def __init__(self, target):
        self.target, self._listener = target, socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while caller := self._listener.accept()[0]:
                threading.Thread(target=self._relay, args=[caller], daemon=True).start()

    def _relay(self, caller):
        address = "127.0.0.1", httpx.URL(self.target.url).port
        with caller, suppress(OSError), socket.create_connection(address) as server:
            other = {caller: server, server: caller}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)
