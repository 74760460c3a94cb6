"""The errors that a user can cause. Each message names the cause, and the file where there is one."""


class Refused(Exception):
    """The answer is no: this model, plan or request cannot run.

    `field` names the part of a request that is at fault, where one is.
    """

    def __init__(self, *message: object, field: str | None = None) -> None:
        super().__init__(*message)
        self.field = field


class Unreadable(Refused):
    """A file or repository cannot be read as what it claims to be."""


class BadUsage(Refused, ValueError):
    """An argument makes no sense."""


class TooLong(Refused):
    """A prompt that the context cannot hold. `tokens` may be a lower bound, and both are None where unknown."""

    def __init__(self, message: str, tokens: int | None = None, context: int | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens
        self.context = context


class RankLost(Refused):
    """One rank died or failed, which ended them all."""


class DeviceLost(RankLost):
    """A driver has given up on its device, and everything that was loaded there is gone."""
