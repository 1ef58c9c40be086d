"""Resolves a caller's settings, and checks the one valve that only the host can judge: the summariser."""

from dataclasses import replace

from ..core.cache import BoundedCache
from ..settings.parsers import ModelChoice
from ..settings.resolve import Problem, Settings, resolve_settings
from .caller import Caller
from .logs import logger
from .models import Model
from .webui import Json, may_use_model

_logged_problems: BoundedCache[bool] = BoundedCache(500)


async def settings_for(caller: Caller, model: Model) -> Settings:
    settings = resolve_settings(caller.valves, caller.personal_valves, model.ids)
    admins_choice = resolve_settings(caller.valves, {}, model.ids).summarizer_model
    problems = list(settings.problems)
    chosen = ModelChoice()
    for choice in dict.fromkeys([settings.summarizer_model, admins_choice]):
        is_personal = choice != admins_choice
        listing = _listing_of(caller, choice.id) if choice.id else None
        if not choice.id or (listing and (not is_personal or await may_use_model(caller.user, listing))):
            chosen = replace(choice, id=listing["id"] if listing else "")
            break
        # One wording for both causes, so that nobody can probe for the ids of private models.
        cause = "no model that you may use has this id" if is_personal else "no model has this id"
        problems.append(Problem("summarizer_model", choice.id, cause, is_personal))
    _log_once(problems)
    return replace(settings, summarizer_model=chosen, problems=tuple(problems))


def _log_once(problems: list[Problem]) -> None:
    for problem in problems:
        if not _logged_problems.get(problem):
            _logged_problems.put(problem, True)
            logger.warning("Context Compactor: valve %s is ignored: %s", problem.valve, problem.cause)


def _listing_of(caller: Caller, model_id: str) -> Json | None:
    models = dict(caller.request.app.state.MODELS.items())
    spellings = (model_id.casefold(), f"{model_id.casefold()}:latest")
    return models.get(model_id) or next((found for key, found in models.items() if key.casefold() in spellings), None)
