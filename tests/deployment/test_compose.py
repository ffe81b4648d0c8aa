"""The image's inputs, and the stack as Compose reads it."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from meanvc_service.settings import Settings
from tests.deployment.programs import (
    SECRETS,
    VARIABLES,
    compose,
    compose_services,
    dashboard_panels,
    read_yaml,
)
from tests.support import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def services():
    return compose_services()


def locked(name):
    text = (ROOT / f"requirements/{name}.txt").read_text()
    pins = dict(re.findall(r"^([\w.-]+)==(\S+) \\\n +--hash", text, re.MULTILINE))
    assert len(pins) == len(re.findall(r"^\S", text, re.MULTILINE)), "only hashed pins belong here"
    return pins


def test_the_locks_meet_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for name, listed in {
        "build": project["build-system"]["requires"],
        "serve": project["project"]["dependencies"],
        "loadtest": project["project"]["optional-dependencies"]["loadtest"],
    }.items():
        pins = locked(name)
        for need in map(Requirement, listed):
            pin = pins.get(canonicalize_name(need.name), "0")
            assert pin in need.specifier, f"run `make lock` for {need}"
    assert "torch" not in locked("serve")
    assert locked("serve").items() <= (locked("serve") | locked("loadtest")).items()


def test_the_builder_gets_all_that_is_copied():
    copies = re.findall(r"^COPY ([^-].*) \S+$", DOCKERFILE, re.MULTILINE)
    sources = [Path(source) for copy in copies for source in copy.split()]
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert {source.parts[0] for source in sources} == set(allowed)
    assert [source for source in sources if not (ROOT / source).exists()] == []


def test_every_variable_is_a_setting(services):
    assert {*re.findall(r"MEANVC_\w+", DOCKERFILE), *services["meanvc"]["environment"]} <= VARIABLES


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(secret):
    result = compose({name: value for name, value in SECRETS.items() if name != secret})
    assert (result.returncode, secret in result.stderr) == (1, True)


def test_only_the_service_and_grafana_are_published_and_only_on_loopback(services):
    ports = {
        (name, port.get("host_ip"), port["target"])
        for name, service in services.items()
        for port in service.get("ports", [])
    }
    assert ports == {("meanvc", "127.0.0.1", 8000), ("grafana", "127.0.0.1", 3000)}


def test_each_container_reaches_only_what_it_needs(services):
    def neighbours(name):
        networks = services[name]["networks"].keys()
        return {other for other in services if networks & services[other]["networks"]} - {name}

    assert neighbours("redis") == {"meanvc"}
    assert neighbours("prometheus") == {"meanvc", "grafana"}
    assert "meanvc" in neighbours("locust")


def test_containers_are_confined_and_their_mounts_exist(services):
    for service in services.values():
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        for mount in service.get("volumes", []):
            assert mount["type"] == "volume" or Path(mount["source"]).is_dir()


def test_the_drain_ends_before_the_kill(services):
    grace = int(services["meanvc"]["stop_grace_period"].removesuffix("s"))
    assert grace >= Settings.model_fields["drain_seconds"].default + 5


def test_panels_use_the_provisioned_data_source():
    (source,) = read_yaml("deploy/grafana/datasources/prometheus.yml")["datasources"]
    assert {panel["datasource"]["uid"] for panel in dashboard_panels()} == {source["uid"]}


def test_the_documented_override(tmp_path):
    page = (ROOT / "docs/deployment.md").read_text()
    (override,) = re.findall(r"```yaml\n(services:.*?)```", page, re.DOTALL)
    (tmp_path / "override.yml").write_text(override)
    service = compose_services("-f", tmp_path / "override.yml")["meanvc"]
    assert set(service["environment"]) <= VARIABLES
    udp = Settings(webrtc_ports=service["environment"]["MEANVC_WEBRTC_PORTS"]).udp_ports
    published = [port for port in service["ports"] if port["protocol"] == "udp"]
    assert [(int(p["published"]), p["target"]) for p in published] == [(n, n) for n in udp]
