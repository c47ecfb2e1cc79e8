"""Writes made-up support tickets, as JSON Lines on stdout. Each label is that of its template."""

import json
import random

TICKETS = 3000
OPENINGS = ["", "Hello,", "Hi team,", "Good morning,", "Sorry to bother you, but", "For the second time:"]
TIMES = ["", "today", "since Monday", "again", "this week", "after my last order"]
CLOSINGS = ["", "Thanks.", "Please help.", "Can you look into it?", "This is urgent.", "What should I do?"]
COMPLAINTS = {
    "billing": (
        [
            "I was charged twice for {}",
            "the invoice for {} is wrong",
            "I want a refund for {}",
            "I paid too much for {}",
        ],
        ["my subscription", "the annual plan", "one order", "the app", "a parcel", "my account"],
    ),
    "delivery": (
        ["{} has not arrived", "the courier lost {}", "{} went to the wrong address", "tracking shows nothing for {}"],
        ["my parcel", "the package", "my order", "the replacement", "the box", "what I paid for"],
    ),
    "login": (
        ["I forgot the password for {}", "I cannot sign in to {}", "I am locked out of {}", "I get no code for {}"],
        ["my account", "the app", "the website", "my profile", "the billing page", "the tracking page"],
    ),
    "bug": (
        ["{} crashes", "{} freezes on a blank screen", "{} is very slow", "{} shows an error and closes"],
        ["the app", "the website", "the search", "the new version", "the invoice page", "my profile"],
    ),
}


def main() -> None:
    pick = random.Random(0).choice
    for _ in range(TICKETS):
        team = pick(list(COMPLAINTS))
        templates, subjects = COMPLAINTS[team]
        complaint = f"{pick(templates).format(pick(subjects))} {pick(TIMES)}".strip()
        print(json.dumps({"text": f"{pick(OPENINGS)} {complaint}. {pick(CLOSINGS)}".strip(), "label": team}))


if __name__ == "__main__":
    main()
