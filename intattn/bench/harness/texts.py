"""Texts of the kinds that people embed. Prose and code come from Python's own manual and library."""

import argparse
import inspect
import re
from pydoc_data.topics import topics

# ruff: noqa: RUF001
OTHER_SCRIPTS = [
    "Паром отходит каждые двадцать минут, а ночью только раз в час.",
    "Библиотека переехала в новое здание, и читальный зал теперь находится на втором этаже.",
    "渡轮每二十分钟开一班，夜间每小时一班。六岁以下的儿童免费乘坐。",
    "图书馆已经搬到新楼，阅览室现在在二楼。",
    "フェリーは二十分ごとに出発します。霧の日は運休になります。",
    "図書館は新しい建物に移りました。",
    "도서관은 새 건물로 이전했고 열람실은 이제 이층에 있습니다.",
    "تغادر العبارة كل عشرين دقيقة، ويسافر الأطفال مجانا.",
    "הספרייה עברה לבניין חדש, וחדר הקריאה נמצא בקומה השנייה.",
    "नाव हर बीस मिनट में चलती है और बच्चों का टिकट नहीं लगता।",
    "Το πλοίο φεύγει κάθε είκοσι λεπτά από το λιμάνι.",
    "ห้องสมุดย้ายไปอยู่อาคารใหม่แล้ว",
    "Phà khởi hành hai mươi phút một chuyến, trẻ em được miễn phí.",
    "Die Fähre fährt alle zwanzig Minuten, bei Nebel verkehrt ein Ersatzbus.",
    "La bibliothèque a déménagé : la salle de lecture se trouve désormais au deuxième étage.",
    "Tickets 🎫 cost 3 € — 日票 8 €, дети бесплатно 🚲",
]
SHORT = ["", " ", ".", "a", "?", "no", "Yes!", "42", "cat", "🙂", "猫", "ferry times", "New York", "\n", "x = 1", "OK"]
QUERIES = [
    "how do I catch an exception",
    "what is the difference between a class and an instance",
    "when is a name local to a function",
    "format a number with two decimal places",
    "what does the yield statement do",
    "how are two sequences compared",
    "set a breakpoint in the debugger",
    "how does importing a module work",
]


def python_manual() -> str:
    """English that every installation has. It changes with Python's version."""
    return "".join(topics.values())


def prose(count: int) -> list[str]:
    """Paragraphs of 4 to 120 words, from all over the manual."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n") if re.match(r"[A-Z]\w* \w", part))
    flowed = list(dict.fromkeys(" ".join(words) for part in paragraphs if 4 <= len(words := part.split()) <= 120))
    return flowed[:: len(flowed) // count][:count]


def code(count: int) -> list[str]:
    """Whole methods, of which some are past any encoder's length."""
    return [inspect.getsource(method) for _, method in inspect.getmembers(argparse.ArgumentParser, inspect.isfunction)][
        :count
    ]


def by_kind() -> dict[str, list[str]]:
    return {"prose": prose(128), "code": code(32), "other scripts": OTHER_SCRIPTS, "short": SHORT}
