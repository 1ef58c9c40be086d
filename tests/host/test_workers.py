"""Two workers on real PostgreSQL and Redis, which is how Open WebUI outgrows one machine."""

import time

import pytest
from redis import Redis

from chats import turns
from compactor_tools.api import Api
from compactor_tools.databases import HAS_DATABASES, MISSING_DATABASES, databases
from compactor_tools.launcher import Host
from compactor_tools.page import Chat, Tab
from compactor_tools.scripted.model import stand_in_summary
from rig import Rig, state_of, until

pytestmark = pytest.mark.skipif(not HAS_DATABASES, reason=MISSING_DATABASES)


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


def summary_under_way(rig, gate):
    """A chat whose summary the first worker has begun, and can't finish until the gate opens."""
    model = rig.model(summarise=lambda call: gate.wait() and stand_in_summary(call))
    chat = rig.chat(model, turns(20))
    rig.say(chat, "One")
    until(lambda: model.of_kind("summary"))
    return model, chat


def on(tab, chat):
    return Chat(tab, chat.model, chat.id, chat.leaf)


def test_a_chat_is_summarised_once_and_a_note_from_one_worker_is_used_by_the_other(workers, gate):
    rig, second_tab = workers
    model, chat = summary_under_way(rig, gate)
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


def test_a_redis_that_fails_on_the_lock_costs_no_summary(workers):
    rig, _ = workers
    chat = rig.chat(rig.model(), turns(10))
    with Redis.from_url(rig.host.env["REDIS_URL"]) as redis:
        redis.execute_command("ACL SETUSER default -evalsha")  # which renews and releases a lock
        try:
            assert chat.send("/compact now").text.startswith("Compacted 9")
        finally:
            redis.execute_command("ACL SETUSER default +evalsha")


def test_a_worker_that_dies_holding_the_lock_does_not_stall_the_chat(workers, gate):
    rig, second_tab = workers
    _, chat = summary_under_way(rig, gate)
    rig.host.stop()
    gate.set()
    chat = on(second_tab, chat)
    assert "<chat_record>" in rig.say(chat, "Two").text
    until(lambda: state_of(chat)["checkpoints"][-1]["layout"]["notes"])
    assert "<model_notes>" in rig.say(chat, "Three").text
