import os
import threading

import pytest
from hypothesis import HealthCheck, settings

from compactor_tools import page
from compactor_tools.launcher import Host
from compactor_tools.scripted.server import Provider
from rig import Rig

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", 150)),
    suppress_health_check=list(HealthCheck),
    database=None,
)
settings.load_profile("seeded")
page.TURN_TIMEOUT_SECONDS = 90  # no scripted turn is slow, and a hung test should fail soon


@pytest.fixture(scope="session")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="session")
def shared_rig(provider, tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    with Host(folder, openai_url=f"{provider.url}/v1", ollama_url=provider.url) as host:
        rig = Rig(host, provider)
        rig.install()
        with rig.tab:
            yield rig


@pytest.fixture
def rig(shared_rig, request):
    """Default valves, and a check that the filter logged no fault of its own."""
    log_start = shared_rig.host.log.stat().st_size
    shared_rig.provider.models.clear()
    shared_rig.logged = lambda: shared_rig.host.log.read_bytes()[log_start:].decode(errors="replace")
    yield shared_rig
    shared_rig.valves()
    shared_rig.user_valves()
    if not request.node.get_closest_marker("faulty"):
        assert not [line for line in shared_rig.logged().splitlines() if "Context Compactor failed" in line]


@pytest.fixture
def gate():
    """A scripted summariser can hang on this; it opens when the test ends."""
    event = threading.Event()
    yield event
    event.set()
