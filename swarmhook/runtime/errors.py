"""The one kind of expected failure, and safe ways to show other people's text."""


class SwarmhookError(Exception):
    """A problem and what to do about it. Together they read as one sentence."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem}; {fix}" if fix else problem)
        self.problem = problem
        self.fix = fix


class UnknownGpuError(SwarmhookError):
    """A refusal that a newer look at the hardware might overturn."""


def printable(text: str) -> str:
    """Spell out line breaks, escape codes and other control characters."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def brief(text: str, limit: int = 100) -> str:
    return printable(text if len(text) <= limit else text[:limit] + "...")


def quoted(value: object) -> str:
    return f"'{brief(str(value))}'"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
