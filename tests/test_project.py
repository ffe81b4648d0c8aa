"""What the README and docs tell people to run."""

import csv
import json
import re
import subprocess
import sys

import pytest

from meanvc_core.audio.reading import read_path
from meanvc_core.presets import SAMPLE
from meanvc_service.problems import KINDS
from tests.harness import MEANVC
from tests.support import ROOT, lag_ms
from tools import settings_page


def run(*command, cwd=ROOT):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def locust(server, *arguments, files="loadtest/locustfile.py"):
    return run(
        sys.executable, "-m", "locust", "-f", files, "--headless", "-H", server.url, *arguments
    )


def run_example(page, server, folder):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (folder / "sample.wav").write_bytes(SAMPLE.read_bytes())
    code = code.replace("127.0.0.1:8000", server.url.removeprefix("http://"))
    return run(sys.executable, "-c", code, cwd=folder)


def test_the_integration_pages_client(server, tmp_path):
    result = run_example("docs/integrations.md", server, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_readmes_client(server, speech, tmp_path):
    result = run_example("README.md", server, tmp_path)
    assert result.returncode == 0, result.stderr
    converted = read_path(tmp_path / "converted.wav")
    assert len(converted) == len(speech)
    assert abs(lag_ms(speech, converted)) <= 5


def test_the_settings_page_is_up_to_date():
    assert (ROOT / "docs/settings.md").read_text() == settings_page.page()


def test_the_docs_name_every_metric_and_error(server):
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    metrics = re.findall(r"TYPE (meanvc_\w+)", server.http.get("/metrics").text)
    names = [name for name in metrics if not name.endswith("_created")]
    names += [kind.code for kind in KINDS.values()]
    assert [name for name in names if f"`{name}`" not in docs] == []


def test_serving_imports_no_torch_and_the_gateway_no_runtime():
    check = "import sys, meanvc_service.{}; sys.exit({!r} in sys.modules)"
    for module, unwanted in [("server", "onnxruntime"), ("workers.__main__", "torch")]:
        assert run(sys.executable, "-c", check.format(module, unwanted)).returncode == 0


def test_bench_reports_ratios_of_what_it_timed():
    report = json.loads(run(*MEANVC, "bench", "--json", "--steps", "2").stdout)
    rows = {(row["profile"], row["batch"]): row for row in report["rows"]}
    assert set(rows) == {(p, batch) for p in ("fast", "relaxed") for batch in (1, 4, 16, 32, 64)}
    row = rows["fast", 32]
    assert row["streams_per_core"] == pytest.approx(32 * 20 / row["step_ms"], rel=0.01)
    assert row["times_eager"] == pytest.approx(32 * row["eager_ms"] / row["step_ms"], rel=0.02)
    assert [target["measured"] for target in report["targets"]] == [
        row["over_products"],
        row["times_eager"],
        rows["fast", 1]["times_eager"],
    ]


LENIENT = "--objective-ms", "9999", "--playout-ms", "9999", "--call-seconds", "1"


def test_the_load_test_runs_every_user_and_agrees_with_the_server(server, tmp_path):
    result = locust(server, "-u5", "-r5", "-t4", "-s3", "--csv", tmp_path / "run", *LENIENT)
    assert result.returncode == 0, result.stdout + result.stderr
    with (tmp_path / "run_stats.csv").open() as file:
        rows = {row["Name"]: row for row in csv.DictReader(file)}
    assert {"call", "/v1/voices", "/v1/convert"} <= set(rows)
    assert float(rows["delay"]["Median Response Time"]) >= 40
    replies, chunks = map(int, re.findall(r"saw (\d+)", result.stdout))
    assert replies == pytest.approx(chunks, rel=0.15)


def test_the_load_test_fails_when_the_objective_is_missed(server):
    result = locust(server, "-u1", "-t2", "--objective-ms", "39", "Caller")
    assert (result.returncode, "p99 of delay" in result.stdout) == (1, True)


@pytest.mark.slow
def test_the_step_shape_finds_the_knee(start_server):
    steps = "-u4", "--step-users", "2", "--step-seconds", "4", *LENIENT, "Caller"
    files = "loadtest/locustfile.py,loadtest/steps.py"
    result = locust(start_server(max_streams=3, max_delay_ms=9999), *steps, files=files)
    assert (result.returncode, "The knee is at 2 users" in result.stdout) == (1, True)


def test_webrtc_callers(server):
    result = locust(server, "-u1", "-t8", *LENIENT, files="loadtest/webrtc.py")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"RTC +offer", result.stderr)
