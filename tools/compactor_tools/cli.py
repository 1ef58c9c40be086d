"""The `compactor` command."""

import contextlib
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markdown import Markdown
from rich.table import Table
from socketio.exceptions import SocketIOError

from . import check as checking
from . import install as installing
from .api import HostError
from .bundle import GENERATED, SOURCE, bundle, function_form, function_text
from .launcher import prepare_to_host
from .page import Chat, Tab
from .valve_docs import VALVE_DOCS, valve_docs

app = typer.Typer(help="Context Compactor for Open WebUI.", no_args_is_help=True, add_completion=False)
console = Console(markup=False, highlight=False, soft_wrap=True)

Url = Annotated[str, typer.Option(help="Where Open WebUI is, such as http://localhost:8080.")]
Key = Annotated[
    str,
    typer.Option(envvar="OPEN_WEBUI_API_KEY", prompt="API key", hide_input=True, help="An API key or session token."),
]


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (HostError, OSError, SocketIOError) as error:
        typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(1) from None


@app.command()
def build(
    output: Annotated[Path | None, typer.Option(help="Where to write the file. Its JSON goes beside it.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Write nothing; fail if a generated file is stale.")] = False,
) -> None:
    """Write the file to paste, and the JSON that Admin > Functions > Import takes."""
    in_checkout = SOURCE.is_dir()
    text = bundle() if in_checkout else function_text()
    path = output or (GENERATED if in_checkout else Path(GENERATED.name))
    path = path / GENERATED.name if path.is_dir() else path
    files = {path.with_suffix(".json"): json.dumps([function_form(text)], indent=1) + "\n", path: text}
    if in_checkout and output is None:
        files[VALVE_DOCS] = valve_docs()
    with one_line_errors():
        for file, content in files.items():
            if not check:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(content, encoding="utf-8", newline="\n")
                console.print(f"Wrote {file}")
            elif file.read_text(encoding="utf-8") != content:
                raise HostError(f"{file} is stale. Run `compactor build`.")


@app.command()
def install(
    url: Url,
    key: Key,
    model: Annotated[list[str] | None, typer.Option(help="Only for this model; repeat for more.")] = None,
) -> None:
    """Install or upgrade the filter and switch it on. Valves are kept."""
    with one_line_errors():
        console.print(installing.install(installing.connect(url, key, needs_admin=True), model or []))


@app.command()
def uninstall(url: Url, key: Key) -> None:
    """Remove the filter and its slash commands."""
    with one_line_errors():
        console.print(installing.uninstall(installing.connect(url, key, needs_admin=True)))


@app.command()
def check(
    url: Url,
    key: Key,
    model: Annotated[str, typer.Option(help="The id of the model to try.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask before spending tokens.")] = False,
) -> None:
    """Try a real set-up in a throwaway chat, and report what fitted and what survived."""
    with one_line_errors(), Tab(api := installing.connect(url, key, needs_admin=False)) as tab:
        chat = Chat(tab, installing.find_model(api, model)["id"])
        checking.ensure_filter_is_on(chat)
        checking.plant_details(chat)
        try:
            context = chat.send("/context show").text
            cost = checking.estimated_cost(context)
            console.print(Markdown(context.partition("**Compactions")[0]), soft_wrap=False)
            console.print(f"\nThe check will use up to about {cost:,} tokens of {chat.model}.")
            if not yes:
                typer.confirm("Go on?", default=True, abort=True)
            with console.status("") as status:
                findings = checking.run_check(chat, status.update)
        finally:
            api.call("DELETE", f"/api/v1/chats/{chat.id}")
    if not _print_findings(findings):
        raise typer.Exit(1)


def _print_findings(findings: checking.Findings) -> bool:
    steps = Table("step", "seconds", "prompt tokens", "result")
    for name, reply in findings.steps:
        result = reply.error or (reply.text.split(". ")[0].replace("*", "") if "compaction" in name else "fitted")
        steps.add_row(name, f"{reply.seconds:.1f}", str(reply.usage.get("prompt_tokens", "")), result[:200])
    details = Table("detail", "in the summary", "in the model's answer")
    for kind, in_answer in findings.in_answer.items():
        details.add_row(kind, "yes" if findings.in_summary[kind] else "no", "yes" if in_answer else "no")
    failed = [
        name
        for name, reply in findings.steps
        if reply.error or ("compaction" in name and not reply.text.startswith("Compacted"))
    ]
    console.print(steps, details, soft_wrap=False)
    console.print(f"Failed: {', '.join(failed)}." if failed else "Every request fitted, and both compactions worked.")
    return not failed


@app.command()
def demo(
    model_url: Annotated[
        str, typer.Option(help="An OpenAI-compatible base URL, such as http://localhost:8000/v1.")
    ] = "",
    model_key: Annotated[str, typer.Option(envvar="MODEL_API_KEY", help="That provider's key.")] = "",
    ollama_url: Annotated[str, typer.Option(help="Where to look for Ollama.")] = "http://127.0.0.1:11434",
    port: Annotated[int, typer.Option(help="Default: any free one.", min=0, max=65_535)] = 0,
) -> None:
    """Start a local Open WebUI with the filter on and a long sample chat."""
    with one_line_errors(), contextlib.suppress(KeyboardInterrupt):
        prepare_to_host()
        from .demo import STAND_IN, running_demo

        console.print("Starting Open WebUI…")
        with running_demo(
            model_url=model_url.strip().rstrip("/"), model_key=model_key, ollama_url=ollama_url, port=port
        ) as shown:
            account = shown.host.account
            label = " (a scripted stand-in, not a real model; start Ollama or pass --model-url for one)"
            console.print(
                f"\nOpen      {shown.chat_url}\nEmail     {account['email']}\nPassword  {account['password']}"
            )
            console.print(f"Model     {shown.model}{label * (shown.model == STAND_IN)}")
            console.print(f"\nTry “{shown.question}”, then /context.\nCtrl-C stops it and deletes its data.")
            threading.Event().wait()


@app.command()
def bench(
    only: Annotated[list[str] | None, typer.Option(help="A workload to run; repeat for more. See the docs.")] = None,
    other_filter: Annotated[
        list[Path] | None, typer.Option("--filter", exists=True, dir_okay=False, help="Another filter to compare.")
    ] = None,
    locomo: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="LoCoMo's JSON file.")] = None,
    tau_bench: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="tau-bench runs, as JSON.")
    ] = None,
    model_url: Annotated[str, typer.Option(help="For `answers`: a real model's OpenAI-compatible base URL.")] = "",
    seed: Annotated[int, typer.Option(help="Changes every generated chat.")] = 0,
    plot: Annotated[Path, typer.Option(help="Where to draw prompt size and wait by turn.")] = Path("bench.svg"),
) -> None:
    """Replay the same chats under no compaction, the built-in one, this filter and any others."""
    with one_line_errors():
        prepare_to_host()
        from .bench.main import Options, run_benchmarks

        run_benchmarks(Options(only or [], other_filter or [], locomo, tau_bench, model_url, seed, plot), console)
