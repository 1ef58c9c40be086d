"""The `compactor` command."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from chats import turns
from compactor_tools import install
from compactor_tools.api import Api
from compactor_tools.bundle import CHECKOUT, FUNCTION_ID, bundle, function_text
from compactor_tools.check import DETAILS, REPLACEMENT
from compactor_tools.cli import app
from compactor_tools.demo import STAND_IN, running_demo
from compactor_tools.launcher import NOWHERE
from compactor_tools.page import Chat, Tab
from compactor_tools.scripted.model import Say
from compactor_tools.scripted.prompt import message_text, passages_in


def run(*arguments, key="", **options):
    return CliRunner().invoke(app, arguments, env={"OPEN_WEBUI_API_KEY": key or None, "COLUMNS": "200"}, **options)


def as_admin(rig, command, *arguments, **options):
    return run(command, "--url", f" {rig.host.url}/ ", *arguments, key=rig.admin.token, **options)


def commands(api):
    return {prompt["command"]: prompt["content"] for prompt in api.get("/api/v1/prompts/")}


def test_the_generated_files_are_fresh():
    assert run("build", "--check").exit_code == 0


def test_build_writes_the_file_and_its_import_json(tmp_path):
    assert run("build", "--output", str(tmp_path / "new" / "filter.py")).exit_code == 0
    (function,) = json.loads((tmp_path / "new" / "filter.json").read_text())
    assert function["content"] == (tmp_path / "new" / "filter.py").read_text(encoding="utf-8") == function_text()
    assert function_text().startswith('"""\ntitle: Context Compactor\n') and "\nrequirements:" not in function_text()


@pytest.mark.parametrize(("other", "cause"), [("A = 2", "defined twice: A"), ("B = 1  # from main", "would rewrite")])
def test_the_bundler_refuses_what_would_break_in_one_file(tmp_path, other, cause):
    for name, text in {"__init__": "", "filter": "from .other import B\nA = 1", "other": other}.items():
        (tmp_path / f"{name}.py").write_text(f'"""About."""\n{text}\n')
    with pytest.raises(ValueError, match=cause):
        bundle(tmp_path)


def test_the_file_is_ascii():
    assert bundle().isascii()


def test_only_one_module_imports_the_host():
    importers = [
        path.name for path in CHECKOUT.glob("function/compactor/**/*.py") if "open_webui." in path.read_text("utf-8")
    ]
    assert importers == ["webui.py"]


def test_the_cli_starts_without_open_webui():
    code = "import sys; sys.modules['open_webui'] = sys.modules['tokenizers'] = None\n"
    code += "from compactor_tools.cli import app; app()"
    done = subprocess.run([sys.executable, "-c", code, "demo"], capture_output=True, text=True)
    assert done.returncode == 1 and "`host` extra" in done.stderr


def test_uninstall_install_and_upgrade(rig):
    chosen, other = rig.model(), rig.model()
    try:
        assert "Removed" in as_admin(rig, "uninstall").output
        assert rig.admin.function(FUNCTION_ID) is None and not commands(rig.admin)
        own = rig.admin.post("/api/v1/prompts/create", {"command": "context", "name": "Mine", "content": "My own"})

        assert f"on for {chosen.id}." in as_admin(rig, "install", "--model", chosen.id.upper()).output
        rig.say(rig.chat(chosen, turns(30)), "Next")
        assert rig.chat(other, turns(30)).send("Next").error
        assert commands(rig.admin) == {"compact": "/compact now", "context": "My own", "pin": "/pin {{text}}"}

        rig.valves(keep_first="2")
        upgraded = run("install", "--url", rig.host.url, input=f"{rig.admin.token}\n")
        assert "Upgraded" in upgraded.output and f"on for {chosen.id}." in upgraded.output
        assert rig.admin.get(f"/api/v1/functions/id/{FUNCTION_ID}/valves")["keep_first"] == "2"

        as_admin(rig, "uninstall")
        assert commands(rig.admin) == {"context": "My own"}
        assert not rig.admin.models()[chosen.id]["info"]["meta"]["filterIds"]
        rig.admin.call("DELETE", f"/api/v1/prompts/id/{own['id']}/delete")
    finally:
        assert "on for all models" in as_admin(rig, "install").output


def test_each_mistake_gets_a_one_line_cause(rig, monkeypatch):
    def cause(url, key=rig.admin.token, *arguments):
        result = run("install", "--url", url, *arguments, key=key)
        assert result.exit_code == 1 and len(result.output.splitlines()) == 1
        return result.output

    assert "is not a URL" in cause("localhost:8080")
    assert "Nothing answers" in cause(NOWHERE)
    assert "is not an Open WebUI" in cause(f"{rig.provider.url}/v1")
    assert "is not an Open WebUI" in cause(f"{rig.host.url}/admin")
    assert "does not accept this key" in cause(rig.host.url, "sk-wrong")
    assert "only an admin" in cause(rig.host.url, rig.user.token)
    assert "no model “nope”" in cause(rig.host.url, rig.admin.token, "--model", "nope")

    text = function_text()
    monkeypatch.setattr(install, "function_text", lambda: text.replace("webui_version: 0.", "webui_version: 9."))
    assert "too old" in cause(rig.host.url)
    monkeypatch.setattr(install, "function_text", lambda: text.replace("import is_saved_chat_id", "import gone_name"))
    assert "cannot import name 'gone_name'" in cause(rig.host.url)
    assert "gone_name" in rig.logged()
    assert [function["id"] for function in rig.admin.get("/api/v1/functions/")] == [FUNCTION_ID]
    rig.say(rig.chat(rig.model(), turns(30)), "The installed version still works")


def test_check_reports_the_set_up_and_what_survived_and_cleans_up(rig):
    def read_out_passages(call):
        passages = passages_in(message_text(call.body["messages"][-1]))
        planted = [*(detail.planted for detail in DETAILS), REPLACEMENT]
        return Say(" ".join(sentence for sentence in planted if sentence in passages) or "Noted.")

    rig.valves(keep_images="some")
    model = rig.model(chat=read_out_passages)
    chats = rig.admin.get("/api/v1/chats/")
    declined = as_admin(rig, "check", "--model", model.id, input="n\n")
    assert "will use up to about" in declined.output and not model.calls

    output = as_admin(rig, "check", "--model", model.id, "--yes").output
    for expected in (
        "8,000 tokens, from the provider's model list",
        "1,000 reply",
        "keep_images",
        "Every request fitted",
    ):
        assert expected in output
    assert output.count("Compacted") == 2 and output.count("yes") == 5  # all four answers, and the file name's trace
    promised = int(output.partition("up to about ")[2].split()[0].replace(",", ""))
    assert sum(call.prompt + call.output for call in model.calls) <= promised
    assert rig.admin.get("/api/v1/chats/") == chats


def test_the_demo_has_a_labelled_stand_in_and_a_chat_longer_than_its_window():
    with running_demo(model_url="", model_key="", ollama_url=NOWHERE, port=0) as demo:
        admin = Api(demo.host.url).signed_in("signin", demo.host.account)
        stored = admin.get(f"/api/v1/chats/{demo.chat_url.rpartition('/')[2]}")
        with Tab(admin) as tab:
            reply = Chat(tab, demo.model, stored["id"], stored["chat"]["history"]["currentId"]).send(demo.question)
    assert demo.model == STAND_IN and demo.chat_url.startswith("http://127.0.0.1:")
    assert "not a model" in reply.text and "staging Postgres" in reply.text
    assert any(status.startswith("Compacted") for status in reply.statuses)
