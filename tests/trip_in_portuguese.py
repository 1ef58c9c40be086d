"""Twenty model-written turns in Portuguese, with a lasting rule in the fourth."""

from chats import assistant, user

RULE = "Nunca me sugira alugar um carro."
EXCHANGES = (
    ("Quero passar dez dias no norte de Portugal com a minha mãe.", "Que bom! Em que mês, e com que orçamento?"),
    ("Em setembro. Temos 2400 euros para as duas.", "Dá para viajar com calma, ficando em pensões familiares."),
    ("Por onde começamos?", "Pelo Porto: quatro noites chegam para conhecer a cidade e Gaia."),
    (f"A minha mãe enjoa na estrada. {RULE}", "Combinado. Os comboios chegam a quase todo o lado."),
    ("Que bairro é melhor para dormir?", "Cedofeita é plano, sossegado e tem bons cafés."),
    ("Reservei a Pensão Aurora, código 48213.", "Ótimo. Guarde o código para o dia da chegada."),
    ("Como vamos do aeroporto para lá?", "De metro, pela linha violeta, em cerca de meia hora."),
    ("Ela não pode subir muitas escadas.", "Então use o funicular dos Guindais e evite a Torre dos Clérigos."),
    ("Vale a pena ir a Braga?", "Vale, e o Bom Jesus tem um elevador antigo movido a água."),
    ("E Guimarães?", "Também. O centro histórico é pequeno e faz-se bem a pé."),
    ("Prefiro Guimarães em vez de Braga.", "Fica Guimarães, então, com duas noites."),
    ("Queremos ver as vindimas no Douro.", "Apanhem o comboio até ao Pinhão e durmam lá três noites."),
    ("Há quintas perto da estação?", "Há várias a menos de dez minutos a pé, com visitas guiadas."),
    ("O que devemos provar?", "Bacalhau à Gomes de Sá, caldo verde e, para a sobremesa, pão de ló."),
    ("A minha mãe não come marisco.", "Não há problema: o norte tem muitos pratos de carne e de legumes."),
    ("Já comprei as passagens para o dia 12.", "Perfeito. Com os voos tratados, falta o alojamento no Douro."),
    ("Costuma chover nessa altura?", "Pouco, mas levem um casaco leve para as noites."),
    ("Precisamos de seguro de viagem?", "Convém, sobretudo um que cubra as despesas médicas da sua mãe."),
    ("Ainda não decidi se fazemos o passeio de barco.", "Pode decidir lá; em setembro costuma haver lugares."),
    ("E a última noite, onde fica?", "No Porto, para estarem perto do aeroporto de manhã."),
)
TRIP = [message for asked, answered in EXCHANGES for message in (user(asked), assistant(answered))]
