"""Two workers on real PostgreSQL and Redis, which is how Open WebUI outgrows one machine."""

import contextlib
import glob
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from chats import turns
from compactor_tools.api import Api
from compactor_tools.launcher import Host, free_port
from compactor_tools.page import Chat, Tab
from compactor_tools.scripted.model import stand_in_summary
from rig import Rig, state_of, until

# Debian keeps PostgreSQL's server programs off the PATH.
INITDB = shutil.which("initdb", path=os.pathsep.join([*glob.glob("/usr/lib/postgresql/*/bin"), os.environ["PATH"]]))
pytestmark = pytest.mark.skipif(
    not (INITDB and shutil.which("redis-server")),
    reason="needs PostgreSQL and Redis: `apt install postgresql redis-server`, or the same from conda-forge",
)


@contextlib.contextmanager
def serving(command, ready, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            until(lambda: subprocess.run(ready, capture_output=True).returncode == 0)
            yield
        finally:
            process.send_signal(signal.SIGINT)  # PostgreSQL's fast shutdown


@contextlib.contextmanager
def databases():
    programs, sql_port, redis_port = Path(INITDB).parent, str(free_port()), str(free_port())
    with tempfile.TemporaryDirectory() as folder:
        owner = {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL refuses to run as root
        if owner:
            shutil.chown(folder, "nobody")
        init = [INITDB, "-D", folder, "-U", "webui", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(init, check=True, capture_output=True, cwd=folder, **owner)
        postgres = [programs / "postgres", "-D", folder, "-h", "127.0.0.1", "-p", sql_port, "-k", folder]
        redis = ["redis-server", "--bind", "127.0.0.1", "--port", redis_port, "--save", ""]
        with (
            serving(postgres, [programs / "pg_isready", "-h", "127.0.0.1", "-p", sql_port], cwd=folder, **owner),
            serving(redis, ["redis-cli", "-p", redis_port, "ping"], cwd=folder),
        ):
            yield {
                "DATABASE_URL": f"postgresql://webui@127.0.0.1:{sql_port}/postgres",
                "REDIS_URL": f"redis://127.0.0.1:{redis_port}/0",
                "WEBSOCKET_MANAGER": "redis",
                "WEBUI_SECRET_KEY": "shared by both workers, and long enough",
            }


@pytest.fixture(scope="module")
def workers(provider, tmp_path_factory):
    """Each has its own port, so that a test can choose which one serves a turn."""
    folder, url = tmp_path_factory.mktemp("workers"), f"{provider.url}/v1"
    with databases() as env, Host(folder, openai_url=url, env=env) as one, Host(folder, openai_url=url, env=env) as two:
        rig = Rig(one, provider)
        rig.install()
        with rig.tab, Tab(Api(two.url, rig.user.token)) as second_tab:
            yield rig, second_tab
        assert "Context Compactor failed" not in one.log.read_text() + two.log.read_text()


def on(tab, chat):
    return Chat(tab, chat.model, chat.id, chat.leaf)


def test_a_chat_is_summarised_once_and_a_note_from_one_worker_is_used_by_the_other(workers, gate):
    rig, second_tab = workers
    model = rig.model(summarise=lambda call: gate.wait() and stand_in_summary(call))
    chat = rig.chat(model, turns(20))
    rig.say(chat, "One")
    until(lambda: model.of_kind("summary"))
    chat = on(second_tab, chat)
    rig.say(chat, "Two")
    time.sleep(0.5)  # the second worker's job would have begun by now
    gate.set()
    until(lambda: state_of(chat)["checkpoints"][-1]["layout"]["notes"])
    rig.pause()
    assert "<model_notes>" in rig.say(chat, "Three").text
    assert len({call.text for call in model.of_kind("summary")}) == len(model.of_kind("summary"))


def test_compact_on_both_workers_at_once_is_done_once(workers):
    rig, second_tab = workers
    model = rig.model(summarise=lambda call: time.sleep(1) or stand_in_summary(call))
    chat = rig.chat(model, turns(10))
    replies = [each.post(each.question("/compact now"))[0] for each in (chat, on(second_tab, chat))]
    until(lambda: all(reply.text for reply in replies))
    assert all(reply.text.startswith("Compacted 9") for reply in replies) and len(model.calls) == 1


def test_a_worker_that_dies_holding_the_lock_does_not_stall_the_chat(workers, gate):
    rig, second_tab = workers
    model = rig.model(summarise=lambda call: gate.wait() and stand_in_summary(call))
    chat = rig.chat(model, turns(20))
    rig.say(chat, "One")
    until(lambda: model.of_kind("summary"))
    rig.host.stop()
    gate.set()
    chat = on(second_tab, chat)
    assert "<chat_record>" in rig.say(chat, "Two").text
    until(lambda: state_of(chat)["checkpoints"][-1]["layout"]["notes"])
    assert "<model_notes>" in rig.say(chat, "Three").text
