"""Runs the chosen benchmarks, and prints each as a Markdown table."""

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.console import Console

from ..api import HostError
from ..bundle import FUNCTION_ID, function_text
from ..databases import databases
from ..launcher import Host
from ..page import Tab
from ..scripted.server import Provider
from .arena import Arena, Contender
from .clock import Score, score
from .memory import Recalled, exact_values, locomo_evidence, real_answers
from .overhead import IDLE_FILTER, LOAD_SETTINGS, longest_pause, turn_seconds, under_load
from .plot import draw
from .workloads import Workload, read_locomo, workloads

NOTHING, BUILT_IN = Contender("no compaction"), Contender("built-in", is_built_in=True)
OURS, IDLE = Contender("Context Compactor", FUNCTION_ID), Contender("idle filter", "idle_filter")
PADDED = Contender("idle filter of the same file size", "padded_filter")
BY_DEFAULT = ("talk", "work", "tools", "long", "defaults", "tau", "values", "locomo")
ON_REQUEST = ("answers", "overhead", "load")

Rows = list[list[object]]


@dataclass(frozen=True)
class Options:
    only: list[str]
    other_filters: list[Path]
    locomo: Path | None
    tau_bench: Path | None
    model_url: str
    seed: int
    plot: Path


def run_benchmarks(options: Options, console: Console) -> None:
    chosen = _chosen(options)
    others = {
        Contender(path.stem, f"other_{n}"): path.read_text("utf-8") for n, path in enumerate(options.other_filters)
    }
    compactors = [BUILT_IN, OURS, *others]
    progress = Console(stderr=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        Provider() as provider,
        progress.status("Starting Open WebUI") as status,
        contextlib.ExitStack() as services,
        Host(Path(folder), openai_url=f"{provider.url}/v1", env=_environment(chosen, services)) as host,
        Tab(admin := host.sign_up()) as tab,
    ):
        provider.install_file_tool(admin)
        ours = function_text()
        for contender, text in {
            OURS: ours,
            IDLE: IDLE_FILTER,
            PADDED: IDLE_FILTER.ljust(len(ours), "#"),
            **others,
        }.items():
            admin.save_function(contender.function_id, text)
        arena = Arena(admin, provider, tab, [*compactors, IDLE, PADDED], status.update)

        def table(title: str, header: str, rows: Iterable[list[object]]) -> None:
            lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
            console.print(
                "\n".join(["", f"### {title}", "", f"| {header} |", "|---" * (header.count("|") + 1) + "|", *lines])
            )

        replays = [
            found for found in workloads(options.seed, options.locomo, options.tau_bench) if found.name in chosen
        ]
        if results := [(workload, _replay(arena, workload, [NOTHING, *compactors])) for workload in replays]:
            header = "chat | contender | failed turns | added model time | longest wait | billed tokens | window in use"
            speeds = (row for result in results for row in _speed_rows(*result))
            table("Speed", f"{header} | last exchange kept | turns with passages", speeds)
            draw(results, options.plot)
        if tests := _memory_tests(arena, options, chosen):
            rows = (
                _memory_row(name, contender, run(contender)) for name, run in tests.items() for contender in compactors
            )
            table(
                "Recall",
                "test | contender | found | questions | needless: in the chat / off topic | summary calls | first rule",
                rows,
            )
        if "overhead" in chosen:
            table("The filter's own cost", "measure | idle filter | Context Compactor | ratio", _overhead_rows(arena))
        if "load" in chosen:
            table(
                "Load", "contender | after | failed | summary calls | host memory | still held", _load_rows(arena, host)
            )
        if faults := re.findall(r"Context Compactor failed.*", host.log.read_text(errors="replace")):
            raise HostError(f"The filter logged {len(faults)} faults, so its figures are unsound: {faults[0]}")


def _environment(chosen: set[str], services: contextlib.ExitStack) -> dict[str, str]:
    """SQLite can't take 200 chats at once, with or without a filter."""
    return services.enter_context(databases()) | LOAD_SETTINGS if "load" in chosen else {}


def _chosen(options: Options) -> set[str]:
    asked = {name for item in options.only for name in re.findall(r"[^\s,]+", item.casefold())}
    if unknown := asked - {*BY_DEFAULT, *ON_REQUEST}:
        raise HostError(f"There is no benchmark “{unknown.pop()}”. There are: {', '.join(BY_DEFAULT + ON_REQUEST)}.")
    needs = {"locomo": ("--locomo", options.locomo), "tau": ("--tau-bench", options.tau_bench)}
    for name, (flag, value) in {**needs, "answers": ("--model-url", options.model_url)}.items():
        if name in asked and not value:
            raise HostError(f"The benchmark “{name}” needs {flag}.")
    return asked or {*BY_DEFAULT, *(["answers"] if options.model_url else [])}


def _replay(arena: Arena, workload: Workload, contenders: list[Contender]) -> dict[str, Score]:
    scores = {}
    for contender in contenders:
        chat, _ = arena.enter(contender, workload)
        scores[contender.name] = score([arena.play(chat, exchange) for exchange in workload.exchanges], workload.window)
    return scores


def _speed_rows(workload: Workload, scores: dict[str, Score]) -> Rows:
    def figures(of: Score) -> tuple[float, ...]:
        return of.added_seconds, max(of.waits), of.billed_tokens / 1_000, of.window_share

    rows: Rows = []
    for name, found in scores.items():
        forms = ("{:,.0f} s", "{:.1f} s", "{:,.0f}k", "{:.0%}")
        cells = [
            form.format(value)
            + (f" ({value / base:.1%})" if name not in (NOTHING.name, BUILT_IN.name) and base else "")
            for form, value, base in zip(forms, figures(found), figures(scores[BUILT_IN.name]), strict=True)
        ]
        failed = f"{found.failed_turns} of {len(found.waits)}"
        passages = f"{found.with_passages:.0%}" if name == OURS.name else ""
        rows.append([workload.title, name, failed, *cells, f"{found.last_exchange_kept:.0%}", passages])
    return rows


def _memory_tests(arena: Arena, options: Options, chosen: set[str]) -> dict[str, Callable[[Contender], Recalled]]:
    tests: dict[str, Callable[[Contender], Recalled]] = {}
    if "values" in chosen:
        tests["exact values"] = partial(exact_values, arena, seed=options.seed)
    for conversation in read_locomo(options.locomo) if options.locomo and "locomo" in chosen else []:
        tests[f"LoCoMo {conversation.name}"] = partial(locomo_evidence, arena, conversation=conversation)
    if "answers" in chosen:
        tests["real answers"] = partial(real_answers, arena, seed=options.seed, model_url=options.model_url)
    return tests


def _memory_row(name: str, contender: Contender, found: Recalled) -> list[object]:
    needless = f"{found.needless:.0%}" if contender is OURS else ""
    needless += f" / {found.off_topic:.0%}" if needless and found.off_topic is not None else ""
    rule = {True: "word for word", False: "lost", None: ""}[found.has_rule]
    return [name, contender.name, f"{found.share:.1%}", found.asked, needless, found.summaries, rule]


def _load_rows(arena: Arena, host: Host) -> Rows:
    """Idle filters, in a window that needs no compaction, show what the host itself takes."""
    rows: Rows = []
    for contender, window in ((OURS, 4_096), (PADDED, 32_768), (IDLE, 32_768)):
        for seen in under_load(arena, contender, window, host):
            failed = f"{len(seen.errors)}, the last with {seen.errors[-1][:80]}" if seen.errors else 0
            memory = (f"{size / 1e6:.0f} MB" for size in (seen.resident_bytes, seen.held_bytes))
            rows.append([contender.name, seen.moment, failed, seen.summary_calls, *memory])
    return rows


def _overhead_rows(arena: Arena) -> Rows:
    rows: Rows = []
    for messages, rounds in ((100, 21), (1_000, 21), (10_000, 21)):
        idle, ours = turn_seconds(arena, [IDLE, OURS], messages, rounds)
        rows.append(
            [f"a turn at {messages:,} messages", f"{idle * 1e3:,.0f} ms", f"{ours * 1e3:,.0f} ms", f"{ours / idle:.2f}"]
        )
    return [*rows, ["longest event-loop pause, 5 MB message", "", f"{longest_pause(arena, OURS) * 1e3:.0f} ms", ""]]
