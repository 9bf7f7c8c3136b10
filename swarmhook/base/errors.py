"""What is wrong, and the one kind of expected failure."""


class Problem:
    """What is wrong, and what to do about it. Together they read as one sentence."""

    def __init__(self, message: str, fix: str = "", level: str = "fail", check: str = "") -> None:
        """`level` is fail, warn, skip for what cannot be told, or ok for what a check of doctor's found to be right."""
        self.message = message
        self.fix = fix
        self.level = level
        self.check = check

    def __str__(self) -> str:
        return f"{self.message}; {self.fix}" if self.fix else self.message

    def __repr__(self) -> str:
        return f"Problem{tuple(vars(self).values())}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Problem) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.message, self.fix))

    def marked(self, level: str = "", *, check: str = "") -> "Problem":
        return Problem(self.message, self.fix, level or self.level, check or self.check)

    def error(self) -> "SwarmhookError":
        return SwarmhookError(self.message, self.fix)


class SwarmhookError(Exception):
    """A problem that stops the work in hand."""

    is_worth_a_wait = False  # it would refuse each task that swarm sends, until a placeholder tells swarm of it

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
