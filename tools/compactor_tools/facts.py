"""Exact values that a user mentions in passing, each with a later request for it in other words."""

import random
import re
from dataclasses import dataclass

from .sample import Exchange

RULE = "Never suggest a paid service, and always give sizes in kibibytes."
# In a value, # is a digit and ? a capital letter.
TEMPLATES = (
    ("By the way, staging Postgres listens on {}.", "Which port do I use for the staging database?", "5####"),
    ("Our backups land in /srv/vault/{} every night.", "Where is the nightly backup kept?", "dump-####"),
    (
        "The courier gave us account number {}, for what it's worth.",
        "Fill in our courier account on the form.",
        "??#####",
    ),
    ("Marketing capped the spring campaign at {} euros.", "How much may we spend on the spring campaign?", "1####"),
    ("The warehouse door code changed to {} last week.", "What do I type to get into the warehouse?", "#####"),
    ("We pinned the PDF library to {} after the crash.", "Remind me which PDF version is safe.", "4.##.##"),
    ("The accountant's extension is {}, should you need it.", "How do I phone our accountant?", "7###"),
    ("Legal filed the trademark under {}.", "Put the trademark reference in the footer.", "TM-######"),
    ("The outage got ticket {} in the tracker.", "Link the ticket about the outage.", "OPS-####"),
    ("Guest wifi in the showroom uses the phrase {}.", "A visitor wants to join the showroom wifi.", "otter-###-?"),
    ("The old mail relay sits at {} until June.", "What address has the mail relay?", "10.4#.1#.2#"),
    ("Our insurer quoted policy {} on the letter.", "I need the insurance policy number.", "P#??####"),
    ("The van's registration is {}, if the garage rings.", "Book the van in, using its plate.", "??##???"),
    ("Commit {} was the last good build before the rollback.", "Check out the commit we rolled back to.", "c#a#f##e#"),
    ("The photographer invoices us {} per shoot.", "What does a session with the photographer cost?", "6##.#5"),
    ("Pallets must stay under {} kilos for the lift.", "How heavy can a pallet be?", "8##"),
    ("The freezer alarm trips at minus {} degrees.", "At what temperature does the freezer complain?", "2#.#"),
    ("Our customs broker wants {} on every parcel.", "Which code goes on parcels for customs?", "EORI#######"),
    ("The lease on the annex ends on {}.", "When do we have to leave the annex?", "203#-0#-1#"),
    ("Translations live on the branch {} for now.", "Merge the branch with the translated strings.", "i18n-####"),
    ("The bank assigned merchant ID {} to the kiosk.", "Configure the kiosk with its merchant identifier.", "M#######"),
    ("Our domain renews through reseller contract {}.", "Quote the contract when you renew the domain.", "RC-#####"),
    ("The trade fair put us at stand {}.", "Where will visitors find us at the fair?", "H#-?##"),
    ("The barcode scanners run firmware {}.", "Which firmware is on the scanners?", "fw-#.##.#"),
    ("Payroll exports go to the bucket {}.", "Upload this month's payroll export.", "hr-drop-####"),
    ("The landlord's meter reading was {} in January.", "What did the meter show at the start of the year?", "4#####"),
    ("Our ribbon supplier ships in lots of {}.", "How many ribbons come in one order?", "1##0"),
    ("The test card for refunds ends in {}.", "Try a refund with the usual test card.", "9###"),
    ("Analytics tags the site as {}.", "Add the analytics tag to the new landing site.", "G-??###?#"),
    ("The fire inspection certificate is number {}.", "The council asks for our fire certificate.", "FI/####/##"),
    ("Redis on the canary box needs database index {}.", "Point the canary at the right Redis.", "db1##"),
    ("The VPN profile for contractors is called {}.", "Which VPN should a contractor connect to?", "ext-###-?"),
    ("Our brand colour is {} in the style guide.", "Make the button our brand colour.", "1F#A#C"),
    ("The recycling firm collects under round {}.", "Tell the recycling people which round we are on.", "R##-?#"),
    ("Webhooks are signed with key id {}.", "Rotate the key that signs webhooks.", "whk_######"),
    ("The mascot costume is in locker {}.", "Fetch the mascot outfit for Saturday.", "L-###"),
    ("Our ad agency bills against purchase order {}.", "Which PO covers the agency?", "PO-######"),
    ("The spare projector has serial {}.", "Register the warranty of the projector.", "SN?#####"),
    ("Wholesale buyers get the price list named {}.", "Send a wholesale buyer their prices.", "trade_####.xlsx"),
    ("The pension scheme knows us as employer {}.", "Enrol the new hire in the pension.", "E###/??##"),
)


@dataclass(frozen=True)
class Fact:
    mention: str
    request: str
    value: str


def make_facts(seed: int = 0) -> list[Fact]:
    rng = random.Random(seed)

    def fill(slot: re.Match[str]) -> str:
        return rng.choice("123456789" if slot[0] == "#" else "ABCDEFGHJKMNPRSTUVWXYZ")

    values = [re.sub(r"[#?]", fill, pattern) for _, _, pattern in TEMPLATES]
    return [Fact(said.format(value), asked, value) for (said, asked, _), value in zip(TEMPLATES, values, strict=True)]


def mention_in_passing(exchange: Exchange, sentence: str) -> None:
    """Puts the sentence in the middle of the user's message."""
    first, *rest = re.split(r"(?<=[.?]) ", exchange.question, maxsplit=1)
    exchange.question = " ".join([first, sentence, *rest])
