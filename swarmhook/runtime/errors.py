"""The one kind of expected failure, and safe ways to show other people's text."""


class Problem:
    """What is wrong, and what to do about it. Together they read as one sentence."""

    def __init__(self, message: str, fix: str = "") -> None:
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message}; {self.fix}" if self.fix else self.message

    def __repr__(self) -> str:
        return f"Problem({self.message!r}, {self.fix!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Problem) and (self.message, self.fix) == (other.message, other.fix)

    def __hash__(self) -> int:
        return hash((self.message, self.fix))

    def error(self) -> "SwarmhookError":
        return SwarmhookError(self.message, self.fix)


class SwarmhookError(Exception):
    """A problem that stops the work in hand."""

    def __init__(self, message: str, fix: str = "") -> None:
        self.problem = Problem(message, fix)
        super().__init__(str(self.problem))


class UnknownGpuError(SwarmhookError):
    """A refusal that a newer look at the hardware might overturn."""


class SilentDriverError(UnknownGpuError):
    """The start needs the driver, which has not answered."""

    def __init__(self) -> None:
        super().__init__(
            "the NVIDIA driver does not answer, and this container cannot get its GPUs without it",
            "check it with 'nvidia-smi' and 'sudo dmesg' on this node",
        )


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


def listed(names: list[str], most: int = 4) -> str:
    """As in "a, b and c", or "a, b, c, d and 3 more"."""
    shown = names[:most]
    if len(names) > most:
        shown.append(f"{len(names) - most} more")
    if len(shown) < 2:
        return "".join(shown)
    return f"{', '.join(shown[:-1])} and {shown[-1]}"
