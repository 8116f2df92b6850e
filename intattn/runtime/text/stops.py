"""Finding stop strings, in a whole text and in one that arrives in pieces."""


def cut_at_stop(text: str, stops: tuple[str, ...]) -> tuple[str, bool]:
    """The text before the earliest stop string, and whether there is one."""
    starts = [start for start in map(text.find, stops) if start >= 0]
    return text[: min(starts, default=len(text))], bool(starts)


class StopFinder:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self.held = ""  # the end of the text, which may yet become a stop string
        self.found = False

    def push(self, piece: str) -> str:
        """The further text that is now certain to lie before every stop string."""
        tail = self.held + piece
        before, self.found = cut_at_stop(tail, self._stops)
        starts = range(max(len(tail) - self._longest, 0), len(before))
        open_ends = (start for start in starts if any(stop.startswith(tail[start:]) for stop in self._stops))
        settled = next(open_ends, len(before))
        self.held = tail[settled:]
        return tail[:settled]
