"""The two forms that Open WebUI shows.

Values stay text: the host hides why a save failed, and a stored value that fails validation ends every turn.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


def _valve(default: Any, description: str, *options: str) -> Any:
    menu: dict[str, Any] = {"input": {"type": "select", "options": list(options)}} if options else {}
    return Field(default=default, description=description, json_schema_extra=menu)


class AdminValves(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    mode: str = _valve(
        "auto",
        "auto summarises old turns as the window fills. manual summarises only on /compact, "
        "and still cuts what would overflow.",
        "auto",
        "manual",
    )
    priority: int = _valve(100, "Filters run from low to high. Keep this one last, so that it counts what others add.")
    show_status: bool = _valve(True, "Show a line above the reply when the chat is compacted or something is cut.")
    register_commands: bool = _valve(
        True, "List /compact, /context and /pin in everyone's slash menu. Existing prompts are never replaced."
    )
    debug_logging: bool = _valve(False, "Log each request's figures, and error messages, which may quote chat text.")
    model_overrides: str = _valve(
        "", "Other values for some models, a line each, such as `llama3*: context_window=8k, keep_recent=2k`."
    )

    context_window: str = _valve(
        "auto", "The model's window in tokens, such as 8192 or 128k. auto finds it; /context shows what it found."
    )
    compact_at: str = _valve(
        "auto", "Compact when a request reaches this size, such as 60% or 20k. auto is the window less the reserves."
    )
    reserve_output: str = _valve(
        "auto", "Room kept for the reply. auto follows max_tokens, else an eighth of the window, up to 16k."
    )
    reserve_growth: str = _valve(
        "auto", "Room kept for the next message and recalled passages. auto follows the largest recent turns."
    )
    reserve_margin: str = _valve("auto", "Room kept for counting errors. auto is 3% of the window.")
    tokenizer_mapping: str = _valve(
        "",
        "Models whose tokenizer is exactly one of tiktoken's, such as `my-azure-*=o200k_base`. OpenAI's own names "
        "are known. `*=estimate` never loads a vocabulary.",
    )

    grow_by: str = _valve("off", "Also compact each time the request has grown by this much, such as 10k.")
    max_turns: str = _valve("off", "Also compact when a request holds more than this many turns.")
    max_messages: str = _valve("off", "Also compact when a request holds more than this many messages.")
    min_gain: str = _valve(
        "auto", "Skip a compaction that would free less than this, while the request fits. auto is a tenth of it."
    )
    min_turns: str = _valve("1", "Wait this many turns between compactions, while the request fits.")

    keep_first: str = _valve(
        "0", "Opening turns to keep whole. The opening request is quoted in the summary in any case."
    )
    keep_recent: str = _valve(
        "auto",
        "Recent text that a compaction leaves whole, such as 4k or 30%. auto is about a quarter of the window, up to "
        "20k. The last exchange stays whenever it fits.",
    )
    keep_images: str = _valve("2", "Earlier images that a compaction leaves in the request, newest first.")
    tool_output_budget: str = _valve(
        "auto", "Mask old tool output as soon as it takes more than this. auto masks it only when the window fills."
    )
    protected_tools: str = _valve("", "Tools whose output is never masked, such as `search_memories, plan_*`.")
    file_references: str = _valve("8", "Recently mentioned file names to list in the summary.")

    enable_llm_summary: bool = _valve(
        True, "Let a model write notes on old turns. When off, only the quoted parts of the summary are made."
    )
    summarizer_model: str = _valve(
        "",
        "The model that writes the notes, as `id`, `id@low` or `@low` (the reasoning effort). Empty means the "
        "chat's own model, so a local chat stays local.",
    )
    summary_budget: str = _valve(
        "auto", "Room for the notes; past it they are merged. auto is an eighth of the window, up to 4k."
    )
    summary_instructions: str = _valve("", "Extra guidance for the notes, such as `Keep every citation.`")
    summarizer_chunk: str = _valve(
        "auto", "The most text to summarise in one call. auto is what fits the summariser's window, up to 24k."
    )
    summarizer_concurrency: str = _valve(
        "auto", "Chunks of one chat to summarise at once. auto is 3. Ollama, llama.cpp and LM Studio always get 1."
    )
    summarizer_timeout: str = _valve(
        "10m", "Time limit for one pass of summaries, such as 90s or 10m. Finished chunks are kept."
    )
    warm_cache: str = _valve(
        "auto",
        "After a compaction, have the model read the new prompt before the user needs it. auto does so on "
        "self-hosted runtimes only.",
        "auto",
        "on",
        "off",
    )

    recall_budget: str = _valve(
        "auto",
        "Room for original passages that the new message refers to. auto is about 1k, and up to 4k in large windows. "
        "off also removes the recall tool.",
    )


class PersonalValves(BaseModel):
    """Empty or `default` means the admin's value."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    mode: str = _valve(
        "default", "auto summarises as the window fills; manual, only on /compact.", "default", "auto", "manual"
    )
    show_status: str = _valve("default", "Show a line when the chat is compacted.", "default", "on", "off")
    compact_at: str = _valve("", "Compact when a request reaches this size, such as 60% or 20k.")
    keep_recent: str = _valve("", "Recent text that a compaction leaves whole, such as 4k or 30%.")
    summarizer_model: str = _valve("", "The model that writes the notes: the id of one that you may use.")
    summary_instructions: str = _valve("", "Extra guidance for the notes, such as `Keep every citation.`")
    recall_budget: str = _valve("", "Room for original passages that your message refers to, such as 1k, or off.")
