"""Follows the Dockerfile with no container engine, and runs the result. For `make check-image`.

A minimal Debian with Debian's Python stands in for the base image.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template

import httpx
import pytest
from websockets.sync.client import connect

from meanvc_core.audio import pcm
from tests.deployment.programs import SECRETS, output
from tests.harness import FINISH, eventually, own_network, pieces, read_to_end
from tests.support import ROOT, lag_ms, require

KEY, URL = SECRETS["MEANVC_API_KEY"], "http://127.0.0.1:8000"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
# What an engine sets up, in a mount namespace. Its arguments are the root and then a command.
CONFINE = """
mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && mount -t proc proc "$0/proc" &&
for folder in tmp dev/shm var/lib/meanvc; do
  [ ! -d "$0/$folder" ] || mount -t tmpfs tmpfs "$0/$folder" || exit
done && exec "$@"
"""


@dataclass
class Stage:
    root: Path
    variables: dict
    settings: dict = field(default_factory=lambda: {"USER": "0:0", "WORKDIR": "/"})

    def command(self, *words, **variables):
        assignments = [f"{name}={value}" for name, value in (self.variables | variables).items()]
        enter = "chroot", f"--userspec={self.settings['USER']}", self.root
        return [*enter, "env", "-i", "-C", self.settings["WORKDIR"], *assignments, *words]

    def confined(self, *words, **variables):
        command = self.command(*words, **variables)
        return ["unshare", "--mount", "sh", "-c", CONFINE, self.root, *command]

    def listed(self, name):
        return json.loads(self.settings[name][self.settings[name].index("[") :])

    def copy(self, words, stages):
        origin = ROOT
        if words[0].startswith("--from="):
            origin = stages[words.pop(0).removeprefix("--from=")].root
        target = self.root / str(Path(self.settings["WORKDIR"], words.pop())).lstrip("/")
        target.mkdir(parents=True, exist_ok=True)
        for source in (origin / word.lstrip("/") for word in words):
            output("cp", "-a", f"{source}/." if source.is_dir() else source, target)


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    require(os.geteuid() == 0, "a chroot needs root")
    folder = tmp_path_factory.mktemp("image")
    debian = Stage(folder / "debian", {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"})
    output("debootstrap", "--variant=minbase", "--include=python3-venv", "bookworm", debian.root)
    for path in ("/etc/hosts", CERTIFICATES):  # to reach the index as this machine does
        shutil.copy(path, f"{debian.root}{path}")
    stages = {"python:3.11-slim-bookworm": debian}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        match line.split(maxsplit=1):
            case ["FROM", rest]:
                parent, _, name = rest.split()
                stage = stages[name] = replace(stages[parent], root=folder / name)
                stage.settings = dict(stage.settings)
                output("cp", "-a", stages[parent].root, stage.root)
            case ["ENV", rest]:
                pairs = shlex.split(Template(rest).substitute(stage.variables))
                stage.variables = stage.variables | dict(pair.split("=", 1) for pair in pairs)
            case ["COPY", rest]:
                stage.copy(rest.split(), stages)
            case ["RUN", rest]:
                output(*stage.command("sh", "-c", rest, PIP_CERT=CERTIFICATES))
            case [name, rest] if name != "#":
                stage.settings[name] = rest
    yield stages
    shutil.rmtree(folder)


@contextmanager
def serving(image):
    command = image.confined(*image.listed("ENTRYPOINT"), *image.listed("CMD"), MEANVC_API_KEYS=KEY)
    health = image.confined(*image.listed("HEALTHCHECK"))

    def healthy():
        assert process.poll() is None
        return subprocess.run(health, stderr=subprocess.DEVNULL, check=False).returncode == 0

    with own_network(), ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command))
        stack.callback(process.terminate)
        assert not healthy()
        eventually(healthy)
        yield process


def test_it_serves_as_a_user_on_a_read_only_root(stages, speech):
    image, headers = stages["serve"], {"Authorization": f"Bearer {KEY}"}
    assert "torch" not in output(*image.confined("pip", "list"))
    with serving(image) as process:
        assert Path(f"/proc/{process.pid}").stat().st_uid == 10001
        assert os.statvfs(f"/proc/{process.pid}/root").f_flag & os.ST_RDONLY
        assert httpx.get(URL).status_code == 200
        with connect("ws://127.0.0.1:8000/v1/stream?voice=lark", additional_headers=headers) as ws:
            for message in (*pieces(pcm.encode(speech, "pcm_s16le"), 6400), FINISH):
                ws.send(message)
            converted = read_to_end(ws).samples()
        assert len(converted) == len(speech)
        assert abs(lag_ms(speech, converted)) <= 5
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0


def test_the_load_test_stage_enrols_converts_and_calls(stages):
    locust = stages["loadtest"]
    load = "-u5", "-r5", "-t8", "--objective-ms", "9999", "--playout-ms", "9999"
    command = locust.confined(
        *locust.listed("ENTRYPOINT"), *load, LOCUST_HOST=URL, MEANVC_API_KEY=KEY
    )
    with serving(stages["serve"]):
        assert "Objective met." in output(*command)
