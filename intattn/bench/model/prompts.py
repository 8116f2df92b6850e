"""Requests of the kinds that people make, for timing speculation. Each kind's reply is guessable in its own way."""

_NOTE = """\
Thanks for you're patience while we moved the library to the new building. The reading room are now on the second \
floor, and it is open from nine in the morning untill eight at night. Books that was due during the move can be \
returned without a fine before the end of the month. We has also added twelve desks with lamps and sockets, which \
can be reserved at the front desk or by telephone. Please note that the childrens section will stay closed for an \
other two weeks, because its shelves has not arrived yet. We hope to see you soon, and we appreciates every \
suggestion that you send us."""

_REPORT = """\
The harbour ferry runs every twenty minutes from six in the morning until midnight, and every hour through the \
night. A single ticket costs three euros, and a day pass costs eight. Children under six travel free, and bicycles \
are carried at no charge outside the rush hours, which are from seven to nine and from four to six. In fog or in \
winds above force seven the service is suspended, and a replacement bus leaves from the north gate of the \
terminal. Season tickets are sold only at the terminal's office, which is closed on Sundays. Lost property is kept \
there for thirty days."""

PROMPTS = {
    "chat": "I want to start growing vegetables on a small balcony. What should I think about first?",
    "code": "Write a Python class for a least-recently-used cache, with get and put methods and docstrings.",
    "editing": f"Correct the spelling and grammar of this text. Reply with the whole corrected text.\n\n{_NOTE}",
    "answering": f"{_REPORT}\n\nUsing the text above, explain in detail what a cyclist should know before taking the "
    "ferry, what it costs, and what happens in bad weather.",
}
