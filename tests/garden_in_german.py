"""Ten model-written turns in German, with a lasting rule in the fourth."""

from chats import assistant, user

EXCHANGES = (
    ("Ich möchte im Frühjahr einen Gemüsegarten anlegen.", "Schön! Wie groß ist die Fläche?"),
    ("Etwa 35 Quadratmeter, nach Süden.", "Das reicht für vier Beete und einen Kompost."),
    ("Was wächst dort gut?", "Tomaten, Zucchini, Bohnen und Salat."),
    (
        "Empfiehl mir bitte niemals chemische Spritzmittel. Wir haben einen Hund.",
        "Verstanden, dann arbeiten wir mit Netzen und Mischkultur.",
    ),
    ("Der Boden ist sehr lehmig.", "Arbeite Sand und reifen Kompost ein."),
    ("Ich nehme Hochbeete statt flacher Beete.", "Gute Wahl, sie erwärmen sich früher."),
    ("Das Holz habe ich bestellt, Auftrag 77120.", "Prima. Lärche hält etwa zehn Jahre."),
    ("Wann säe ich die Tomaten?", "Mitte März auf der Fensterbank."),
    ("Wie oft muss ich gießen?", "Im Sommer jeden zweiten Morgen."),
    ("Ob ich eine Regentonne kaufe, weiß ich noch nicht.", "Das kannst du bis Mai entscheiden."),
)
GARDEN = [message for asked, answered in EXCHANGES for message in (user(asked), assistant(answered))]
