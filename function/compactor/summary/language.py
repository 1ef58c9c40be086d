"""Names a chat's language. Unless it is told the name, a small model answers our English instruction in English."""

from collections import Counter
from collections.abc import Sequence

import regex

from ..core.log import Entry

SAMPLED_MESSAGES = 40
SAMPLED_CHARS = 200  # a message starts with prose, even if code or a paste follows
# A wrong name is worse than none, so the winner must be clear.
MIN_DIFFERENT_SIGNS = 4
MIN_LEAD = 2
MAX_CHARS_PER_SIGN = 80
# What is common in a language and rare in the others: letters, and whole words.
LANGUAGE_SIGNS = {
    "English": ("", "the and with of are it that you not this what how can have be your from"),
    "Arabic": ("", "في على إلى هذا هذه أن التي الذي عن مع لا هل كيف لم إذا يمكن غير"),
    "Chinese": ("的了是不我你在有这這们們吗嗎就还還要可以个個没沒为為", ""),
    "Czech": ("řůě", "jsem jsou jste není být také který která nebo jako pro"),
    "Dutch": ("", "het een niet ik voor zijn naar ook wordt worden geen maar hoe deze bij moet kunt"),
    "French": ("", "est une pas pour vous dans avec sur et au du ce cette sont peut faut être très votre"),
    "German": ("ß", "und ist nicht ich mit ein eine für auf zu wir sind von auch oder wird kann im noch"),
    "Greek": ("", "και το να της την του για με δεν είναι από που τα θα στο σε"),
    "Hebrew": ("", "את של לא על זה עם אני הוא יש אם כל או מה גם אין כדי ניתן"),
    "Hindi": ("", "है हैं में और नहीं के की से यह मैं लिए को आप क्या"),
    "Hungarian": ("őű", "az és hogy egy vagy csak még már kell lehet nincs ezt ez nem"),
    "Indonesian": ("", "yang dan untuk dengan tidak ini itu saya dari bisa akan anda adalah dapat karena"),
    "Italian": ("", "che di è per sono della delle anche più questo gli nel essere può ancora ho alla"),
    "Japanese": ("のはをにがでとたしてすまかいな", ""),
    "Korean": ("이다는을를에가요하고의니은어", ""),
    "Persian": ("", "است را که برای این از در به یک شما شود هست کنید"),
    "Polish": ("łęąśż", "jest dla lub czy być który przez tylko oraz"),
    "Portuguese": ("ã", "uma um com em você é ao os mais também muito pode já ainda isso foi"),
    "Romanian": ("șț", "şi în să pentru cu sunt din fost poate dacă această acest trebuie"),
    "Russian": ("ы", "что это как или если только можно ещё еще уже мне его нет когда очень нужно"),
    "Spanish": ("ñ¿¡", "el y los las una del pero más muy hay puede puedes qué cómo ya también"),
    "Swedish": ("", "och är att inte för jag ett på till från också eller vad hur finns"),
    "Thai": ("านรอกเงมยว", ""),
    "Turkish": ("ğı", "bir ve için bu ile olarak daha çok veya gibi yok"),
    "Ukrainian": ("їє", "що це як або якщо та ще вже щоб мені був бути його від"),
    "Vietnamese": ("", "của và là không có được cho một các này tôi bạn với trong để"),
    None: ("ўқңөүәəѓќ", ""),  # of neighbours that would pass for Russian
}


def language_to_ask_for(entries: Sequence[Entry], guidance: str) -> str | None:
    """None leaves it to the model: the guidance has chosen a language, or English may be only what was pasted."""
    is_chosen = any(name and name.lower() in guidance.lower() for name in LANGUAGE_SIGNS)
    return None if is_chosen or (language := language_of(entries)) == "English" else language


def language_of(entries: Sequence[Entry]) -> str | None:
    said = [entry for entry in entries if entry.role != "tool"][-SAMPLED_MESSAGES:]
    sample = " ".join(entry.text[:SAMPLED_CHARS] for entry in said).lower()
    letter_counts, word_counts = Counter(sample), Counter(regex.findall(r"\w+", sample))
    counts = {
        name: [letter_counts[letter] for letter in letters] + [word_counts[word] for word in words.split()]
        for name, (letters, words) in LANGUAGE_SIGNS.items()
    }
    best, second, *_ = sorted(counts, key=lambda name: sum(counts[name]), reverse=True)
    enough = max(MIN_LEAD * sum(counts[second]), len(sample) / MAX_CHARS_PER_SIGN)
    return best if sum(counts[best]) >= enough and sum(map(bool, counts[best])) >= MIN_DIFFERENT_SIGNS else None
