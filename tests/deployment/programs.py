"""The programs that read the deployment's files."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache

import yaml

from meanvc_service.settings import Settings
from tests.support import ROOT, require

SECRETS = {"MEANVC_API_KEY": "k" * 48, "REDIS_PASSWORD": "r" * 48, "GRAFANA_PASSWORD": "g" * 48}
VARIABLES = {f"MEANVC_{name.upper()}" for name in Settings.model_fields}


def installed(program):
    require(path := shutil.which(program), f"{program} is not installed")
    return path


def run(program, *arguments, **options):
    command = [installed(program), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def output(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def running(program, *arguments, **options):
    with subprocess.Popen([installed(program), *arguments], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def read_yaml(path):
    return yaml.safe_load((ROOT / path).read_text())


def compose(secrets=SECRETS, *options):
    """Of the files in the repository alone, whatever .env or override lies beside them."""
    files = "--env-file", ".env.example", "-f", "docker-compose.yml", *options
    config = "--profile", "loadtest", "config", "--format", "json"
    environment = {"PATH": os.environ["PATH"], **secrets}
    return run("docker-compose", *files, *config, cwd=ROOT, env=environment)


def compose_services(*options):
    result = compose(SECRETS, *options)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@cache
def rendered(folder):
    """Resources by kind and name."""
    resources = yaml.safe_load_all(output("kustomize", "build", ROOT / "k8s" / folder))
    return {(each["kind"], each["metadata"]["name"]): each for each in resources}


def dashboard_panels():
    return json.loads((ROOT / "deploy/grafana/dashboards/meanvc.json").read_text())["panels"]
