"""A user's own text, made fit for a terminal or a plot."""


def printable(text: object) -> str:
    """On one line, with nothing in it that a terminal would obey."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text))


def shortened(text: object, longest: int) -> str:
    line = printable(text)
    return line if len(line) <= longest else line[: longest - 1] + "…"
