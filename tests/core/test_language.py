"""Which language the summariser is asked to write in."""

import pytest

from chats import assistant, tool_round, turns, user, words
from compactor.summary.language import language_to_ask_for
from garden_in_german import GARDEN
from scenes import scene_of
from trip_in_portuguese import TRIP

UKRAINIAN = "Що це за помилка? Я вже перевірив її двічі, але вона ще є, якщо запустити знову."
CATALAN = "Vull obrir una botiga amb els meus germans, però encara no sabem què vendre ni on la posarem."
BULGARIAN = "Искам да отворя магазин, но още не знам какво да продавам или само да го дам под наем."
BELARUSIAN = "Мы хочам адкрыць краму ў Мінску, але яшчэ не ведаем, што там прадаваць і колькі гэта будзе каштаваць."


@pytest.mark.parametrize(
    ("chat", "language"),
    [
        (TRIP, "Portuguese"),
        ([*GARDEN, *tool_round(words(2_000))], "German"),
        ([user("我想给公司的官网换一台服务器，你有什么建议吗？")], "Chinese"),
        ([user("会社のサーバーを新しいものに替えたいのですが、どうすればいいですか。")], "Japanese"),
        ([user(UKRAINIAN.upper())], "Ukrainian"),
    ],
)
def test_a_chats_language_is_named(chat, language):
    assert language_to_ask_for(scene_of(chat).log.entries, "") == language


@pytest.mark.parametrize(
    "chat",
    [
        turns(5),
        [user("Fix it: " + "y = el(y); " * 900), assistant("Done.")],
        [user("How do you say this, and what is the tense?"), assistant("¿Qué hay en el armario? It is the present.")],
        [user(CATALAN)],
        [user(BULGARIAN)],
        [user(BELARUSIAN)],
        [user("")],
    ],
    ids=["english", "code", "mixed", "catalan", "bulgarian", "belarusian", "empty"],
)
def test_in_doubt_none_is_named(chat):
    assert language_to_ask_for(scene_of(chat).log.entries, "") is None
