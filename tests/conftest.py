import os
import socket
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from hypothesis import settings

import rankscope
from rankscope._base import errors, state
from rankscope._base.settings import Options
from rankscope._instruments import handlers, sites
from rankscope._telemetry import runtime
from rankscope.testing import capture
from support import PROTOCOLS, QUICK_IMPORTS, environment, is_foreign, loopback, source
from support.collector import Collector, Rotel
from support.jobs import Job
from support.networks import Networks

pytest_plugins = ["support.swallowed"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _quick_imports():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(QUICK_IMPORTS))
        yield


@pytest.fixture(autouse=True)
def _fresh_process_state(monkeypatch, no_swallowed_errors):
    """It depends on that check so that the check comes after this shutdown."""
    for name in filter(is_foreign, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.0/8,localhost")
    yield
    rankscope.shutdown(0.2)
    runtime._options, state.process.secrets = Options(), set()
    handlers._handlers.clear()
    sites._unbind_all()
    errors.warned.clear()
    errors.take_dropped()


@pytest.fixture
def captured():
    with capture() as telemetry:
        yield telemetry


@pytest.fixture
def collectors():
    """Makes collectors, which are not yet started."""
    made = []
    yield lambda *args, **kwargs: made.append(Collector(*args, **kwargs)) or made[-1]
    for collector in made:
        collector.stop()


@pytest.fixture
def collector(collectors):
    return collectors().start()


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
def rotel(collector):
    rotel = Rotel(collector.url).start()
    yield rotel
    rotel.kill()


@pytest.fixture
def silent_url():
    """An endpoint that accepts connections and never answers."""
    with socket.create_server((loopback(), 0)) as server:
        yield "http://{}:{}".format(*server.getsockname())


@pytest.fixture
def spawn():
    """Starts a script, whose standard output can be read line by line."""
    started = []

    def start(code, **variables):
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", source(code)],
            env=environment(**variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()
        process.wait()


@pytest.fixture
def networks():
    with closing(Networks()) as made:
        yield made


@pytest.fixture
def job(tmp_path_factory):
    # Its name is short, since a loader's workers make sockets there, whose paths are limited.
    job = Job(tmp_path_factory.mktemp("job"))
    yield job
    job.close()
    for agent in job.agents:
        print(agent.stderr)  # pytest shows it if the test has failed.
