"""What the filter keeps in the server's memory."""

from chats import turns
from compactor_tools.scripted.model import Say
from rig import until

# Runs when it is saved, and reports through a valve's default.
CENSUS = """
import gc
from pydantic import BaseModel

gc.collect()
ours = [type(it).__name__ for it in gc.get_objects() if str(type(it).__module__).startswith("function_context_comp")]

class Filter:
    class Valves(BaseModel):
        chats: int = sum(name in ("Turn", "Caller", "Log") for name in ours)
"""


def chats_in_memory(rig):
    with rig.other_function(CENSUS) as census:
        return rig.admin.get(f"/api/v1/functions/id/{census}/valves/spec")["properties"]["chats"]["default"]


def test_no_chat_stays_in_memory_once_its_summary_has_ended_failed_or_timed_out(rig, gate):
    rig.restart()  # ends what earlier tests left running
    rig.valves(summarizer_timeout="10s")
    hanging = rig.model(summarise=lambda call: gate.wait() and Say())
    failing = rig.model(summarise=lambda call: Say(error=(500, {"error": "down"})))
    for model in (rig.model(), failing, hanging):
        rig.say(rig.chat(model, turns(30)), "Next")
        until(lambda model=model: model.of_kind("summary"))
    assert chats_in_memory(rig) > 0
    until(lambda: chats_in_memory(rig) == 0)
