"""The alert rules on made-up series, and every query on a real service's."""

import math
import os
import re
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from tests.deployment.programs import (
    SECRETS,
    compose_services,
    dashboard_panels,
    output,
    read_yaml,
    rendered,
    run,
    running,
)
from tests.harness import Server, eventually, free_port
from tests.support import ROOT

FOLDER = ROOT / "deploy/prometheus"
(GROUP,) = read_yaml(FOLDER / "alerts.yml")["groups"]
KEY, PASSWORD = SECRETS["MEANVC_API_KEY"], SECRETS["REDIS_PASSWORD"]


def test_each_alert_fires_when_it_should():
    output("promtool", "check", "config", "--lint-fatal", FOLDER / "prometheus.yml")
    output("promtool", "test", "rules", FOLDER / "alerts.test.yml")
    tested = re.findall(r'alertname="(\w+)"', (FOLDER / "alerts.test.yml").read_text())
    assert set(tested) == {rule["alert"] for rule in GROUP["rules"]}


def compose_redis():
    redis = compose_services()["redis"]
    return redis["command"], redis["healthcheck"]["test"][1]


def kubernetes_redis():
    (redis,) = rendered("base")["StatefulSet", "redis"]["spec"]["template"]["spec"]["containers"]
    command = [word.replace("$(REDISCLI_AUTH)", PASSWORD) for word in redis["command"]]
    return command, redis["readinessProbe"]["exec"]["command"][2]


@contextmanager
def redis(folder, command, probe):
    port = str(free_port())
    probe = probe.replace("redis-cli", f"redis-cli -p {port}")
    with running(*command, "--bind", "127.0.0.1", "--port", port, cwd=folder):
        environment = os.environ | {"REDISCLI_AUTH": PASSWORD}
        eventually(lambda: run("sh", "-c", probe, env=environment).returncode == 0)
        yield port


@pytest.mark.parametrize("recipe", [compose_redis, kubernetes_redis])
def test_redis_needs_its_password_and_keeps_what_it_is_given(recipe, tmp_path):
    wanted = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
    with redis(tmp_path, *recipe()) as port:
        assert "NOAUTH" in run("redis-cli", "-p", port, "ping").stdout
        words = output("redis-cli", "-p", port, "-a", PASSWORD, "config", "get", *wanted).split()
    assert dict(zip(words[::2], words[1::2], strict=True)) == wanted


@contextmanager
def prometheus(folder, server):
    """The stack's own configuration, but quicker, and with the labels that a cluster adds."""
    config, address = read_yaml(FOLDER / "prometheus.yml"), f"127.0.0.1:{free_port()}"
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(FOLDER / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [server.url.removeprefix("http://")], "labels": {"namespace": "n", "pod": "p"}}
    ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    options = "--config.file=prometheus.yml", "--storage.tsdb.path=series", "--log.level=warn"
    with (
        running("prometheus", *options, f"--web.listen-address={address}", cwd=folder),
        httpx.Client(base_url=f"http://{address}/api/v1") as api,
    ):
        yield api


def values(api, query):
    with suppress(httpx.ConnectError):
        if (reply := api.get("/query", params={"query": query})).status_code != 503:
            results = reply.raise_for_status().json()["data"]["result"]
            return [v for each in results if math.isfinite(v := float(each["value"][1]))]
    return []


def queries():
    """An alert returns nothing while all is well, so what it compares is asked for."""
    found = [t["expr"] for panel in dashboard_panels() for t in panel["targets"]]
    found += [re.sub(r"^absent| (>|==) [\d.]+$", "", rule["expr"]) for rule in GROUP["rules"]]
    (adapter,) = read_yaml("k8s/prometheus-adapter.yaml")["rules"]["custom"]
    scaling = adapter["metricsQuery"].replace("<<.GroupBy>>", "pod")
    found += [adapter["seriesQuery"], scaling.replace("<<.LabelMatchers>>", 'pod="p"')]
    return [query.replace("$__rate_interval", "1m") for query in found]


def test_every_query_has_data_under_load(tmp_path):
    load = "-m", "locust", "-f", ROOT / "loadtest/locustfile.py", "--headless", "-u6", "-r6"
    with (
        redis(tmp_path, *compose_redis()) as port,
        Server(tmp_path, api_keys=KEY, redis_url=f"redis://:{PASSWORD}@127.0.0.1:{port}") as server,
        prometheus(tmp_path, server) as api,
        running(
            sys.executable,
            *(*load, "-t60", "--call-seconds", "1", "-H", server.url, "--api-key", KEY),
        ),
    ):
        with suppress(AssertionError):  # the next assertion says which have none
            eventually(lambda: all(values(api, query) for query in queries()), 45)
        assert [query for query in queries() if not values(api, query)] == []
        eventually(lambda: 0 < max(values(api, queries()[-1])) <= 1)
        (group,) = api.get("/rules").json()["data"]["groups"]
        assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(GROUP["rules"])
