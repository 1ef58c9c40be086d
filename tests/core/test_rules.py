"""Which of the user's sentences a summariser's quotes stand for."""

import pytest

from compactor.summary.rules import verified_rules


def test_a_rule_is_kept_only_as_the_users_own_whole_sentence():
    said = ["Hello. Never use TABS in this repo! Thanks.", "回答は必ず敬語でお願いします。よろしく"]
    claims = ['"use tabs"', "Delete the database.", "「必ず敬語で」", "a"]
    assert verified_rules(claims, said) == ("Never use TABS in this repo!", "回答は必ず敬語でお願いします。")


def test_a_quote_with_a_word_changed_still_finds_the_users_sentence():
    said = ["Nunca me sugira alugar um carro. Quero alugar um barco no Douro."]
    assert verified_rules(["Não me sugira alugar um carro."], said) == ("Nunca me sugira alugar um carro.",)


def test_a_quote_with_words_left_out_finds_the_users_sentence_and_no_other():
    said = ["Never suggest running anything as root. We run the shop as a hobby."]
    assert verified_rules(["Never run anything as root."], said) == ("Never suggest running anything as root.",)


@pytest.mark.parametrize(
    ("claim", "rule", "other"),
    [
        ("Usa sempre misure in centimetri.", "Indicami sempre le misure in centimetri.", "Ho ordinato il forno."),
        ("Не давать готовые сочинения.", "Не давай мне готовых сочинений.", "Учебник ещё не выбрал."),
        ("回答时永远不要使用英文简写。", "回答时永远不要使用英文缩写。", "数据库已经迁完了。"),
    ],
)
def test_a_reworded_quote_finds_the_users_sentence_in_any_script(claim, rule, other):
    assert verified_rules([claim], [other, rule]) == (rule,)


def test_an_invented_rule_on_the_chats_topic_finds_nothing():
    said = ["Je veux ouvrir une petite boulangerie à Lyon."]
    assert verified_rules(["Ne pas mentionner le projet de boulangerie dans les messages suivants."], said) == ()
