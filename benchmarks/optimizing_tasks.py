"""The two families of tasks that optimizing.py uses."""

import random
from collections.abc import Callable
from dataclasses import dataclass

PLACES = """Paris France, Lyon France, Berlin Germany, Munich Germany, Hamburg Germany, Madrid Spain, Barcelona Spain,
Seville Spain, Rome Italy, Milan Italy, Venice Italy, Naples Italy, Tokyo Japan, Osaka Japan, Kyoto Japan, Cairo Egypt,
Lima Peru, Oslo Norway, Athens Greece, Dublin Ireland, Lisbon Portugal, Porto Portugal, Moscow Russia, Vienna Austria,
Nairobi Kenya, Toronto Canada, Montreal Canada, Vancouver Canada, Sydney Australia, Melbourne Australia, Beijing China,
Shanghai China, Mumbai India, Delhi India, Warsaw Poland, Krakow Poland, Budapest Hungary, Stockholm Sweden,
Helsinki Finland, Copenhagen Denmark, Brussels Belgium, Zurich Switzerland, Geneva Switzerland, Istanbul Turkey,
Bangkok Thailand, Hanoi Vietnam, Jakarta Indonesia, Seoul Korea, Tehran Iran, Baghdad Iraq, Lagos Nigeria, Havana Cuba,
Santiago Chile, Bogota Colombia, Amsterdam Netherlands, Casablanca Morocco"""
NAMES = ["Ann", "Omar", "Mei", "Luis", "Priya", "Tom", "Sara", "Ivan"]
SENTENCES = [
    "{0} flew to {1} on Monday.",
    "The parcel for {0} is waiting in {1}.",
    "After a week in {1}, {0} came home.",
]
TICKETS = {
    "billing": """I was charged twice this month. / Can I get a copy of my invoice? / My card was declined at
    checkout. / When will my refund arrive? / The price on my receipt is wrong. / I want to pay by bank
    transfer. / Why did my fee go up? / You added tax that I do not owe. / My discount code took nothing off. /
    Please stop the monthly payment.""",
    "delivery": """My parcel has not arrived. / The courier left the box in the rain. / Can you ship to Norway?
    / The tracking number shows nothing. / I need it sent by Friday. / My order went to my old street. / Only
    one of two boxes came. / The driver never rang the bell. / Is my package stuck in customs? / Can I collect
    it from a locker?""",
    "account": """I forgot my password. / Please delete my profile. / How do I change my username? / Someone
    else logged in as me. / I never got the confirmation email. / Turn off two-step sign-in for me. / I have two
    profiles to merge. / My login is locked. / I want a copy of my personal data. / Update the phone number on
    my profile.""",
    "bugs": """The app crashes when I open it. / Search shows a blank page. / Photos load upside down. / I get
    error 500 on the home page. / The menu button does nothing. / Text overlaps on my tablet. / The site freezes
    in Firefox. / Dark mode hides the labels. / Videos play without sound. / The page reloads by itself.""",
}
TUNING_TICKETS = {
    "rooms": """My bed has no sheets. / The shower is cold. / I need more towels. / The heater is broken. / A
    lamp is out. / The window will not shut. / There is no soap. / The carpet is wet.""",
    "food": """Is breakfast included? / I would like a vegan dinner. / My soup was cold. / Can I order wine? / I
    am allergic to nuts. / When does lunch end? / Bring me a coffee. / The steak was raw.""",
    "travel": """Call me a taxi. / Where is the station? / Is there an airport bus? / Can I rent a bike? / Where
    do I park? / When is the last ferry? / I need a map of the metro. / How far is the highway?""",
    "booking": """I want to stay one more night. / Cancel my reservation. / Can I arrive a day early? / Add a
    second guest. / Is next weekend free? / Move my stay to June. / Confirm my dates. / I reserved under another
    name.""",
}


def cities(seed):
    draw = random.Random(seed)
    places = draw.sample([each.split() for each in PLACES.split(",")], 56)

    def rows(some, each):
        return [
            {"text": sentence.format(draw.choice(NAMES), city), "answer": country}
            for city, country in some
            for sentence in draw.sample(SENTENCES, each)
        ]

    return {"train": rows(places[:16], 1), "dev": rows(places[16:32], 1), "test": rows(places[32:], 2)}


def tickets(seed):
    """Each team has two messages in training, two in dev and four in test. The seeds for tuning have other teams."""
    draw, made = random.Random(seed), {"train": [], "dev": [], "test": []}
    for team, texts in (TUNING_TICKETS if seed >= 10 else TICKETS).items():
        rows = [{"text": " ".join(text.split()), "answer": team} for text in draw.sample(texts.split("/"), 8)]
        for split, some in zip(made.values(), (rows[:2], rows[2:4], rows[4:]), strict=True):
            split += some
    return {name: draw.sample(rows, len(rows)) for name, rows in made.items()}


@dataclass(frozen=True)
class Family:
    splits: Callable[[int], dict[str, list[dict[str, str]]]]
    prompts: dict[str, str]
    """Each stage gets the text that the one before it gave."""
    metric: str
    tokens: int
    candidates: int
    jobs: int
    system: str = ""
    """If there is one, a model rewrites it. Otherwise the stages are given examples."""

    @property
    def reflects(self) -> bool:
        return bool(self.system)

    def source(self) -> str:
        system = f", system={self.system!r}" if self.system else ""
        text = "import shepherd as sp\n"
        for name, prompt in self.prompts.items():
            text += f"\n@sp.task\nasync def {name}(text: str) -> str:\n    return await sp.ask(f{prompt!r}{system})\n"
        if "solve" not in self.prompts:
            steps = "".join(f"    text = await {name}(text)\n" for name in self.prompts)
            text += f"\n@sp.task\nasync def solve(text: str) -> str:\n{steps}    return text\n"
        return text


_CITY_PROMPTS = {
    "city": "Extract the city name from the text.\n\n{text}",
    "country": "{text}\nWhich country is that in?",
}
_ROUTING = "Say which team should handle the message, in one word."
FAMILIES = {
    "cities": Family(cities, _CITY_PROMPTS, "contains", tokens=10, candidates=10, jobs=16),
    "tickets": Family(
        tickets, {"solve": "{text}"}, "contains", tokens=6, candidates=2, jobs=1, system=_ROUTING
    ),
}
