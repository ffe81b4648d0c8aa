import os
import shutil
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from meanvc_core.audio.reading import read_path
from meanvc_core.presets import SAMPLE, presets
from meanvc_core.runtime.bundle import Bundle
from meanvc_core.runtime.engine import Engine
from meanvc_core.runtime.enrolment import Reference, finish
from meanvc_core.runtime.prepare import Model
from tests.harness import RedisServer, Server
from tests.support import require

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test, nor any process that it starts, sees the user's settings, cache or voices."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MEANVC_")]:
            patch.delenv(name)
        patch.setenv("MEANVC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MEANVC_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        patch.setenv("MEANVC_MODELS_DIR", str(tmp_path_factory.mktemp("models")))
        yield


@pytest.fixture(scope="session")
def speech():
    """Nine seconds of a low synthetic voice."""
    return read_path(SAMPLE)


@pytest.fixture(scope="session")
def model():
    return Model(Bundle.open())


@pytest.fixture(scope="session")
def engine(model):
    return Engine(model, slot_count=16)


@pytest.fixture(scope="session")
def timbres(engine):
    references = {name: Reference(preset.reference()) for name, preset in presets().items()}
    return {name: finish(engine.enrol(each)).timbre for name, each in references.items()}


@pytest.fixture(scope="session")
def fast(model):
    return model.manifest.profile("fast")


@pytest.fixture(scope="session", params=["fast", "relaxed"])
def profile(model, request):
    return model.manifest.profile(request.param)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared, and patient enough that a busy test machine causes no gap."""
    settings = {"max_delay_ms": 60000, "max_streams": 40, "tenant_max_requests_per_second": 1e6}
    with Server(tmp_path_factory.mktemp("server"), **settings) as server:
        yield server


@pytest.fixture
def start_server(tmp_path):
    """Starts servers with these settings, on one data folder."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Server(tmp_path, **settings))


@pytest.fixture
def redis_server(tmp_path):
    require(shutil.which("redis-server"), "redis-server is not installed")
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def anyio_backend():
    return "asyncio"
