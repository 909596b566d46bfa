"""What a value in a traced model has to do with the rows."""

import dataclasses
import enum


class Kind(enum.Enum):
    SHARED = enum.auto()
    """It is the same in every chunk."""
    ZERO = enum.auto()
    """Shared, and known to be zero."""
    ROWS = enum.auto()
    """It has a part for each row, which owes nothing to the other rows."""
    FALSE = enum.auto()
    """Rows, and known to be false."""
    POSITIONS = enum.auto()
    """The rows' own numbers. They start again in each chunk, so all they can do is index rows."""
    SUM = enum.auto()
    """The sum of what the chunks give."""
    COUPLED = enum.auto()
    """Chunks would change its meaning."""


class Cause(enum.Enum):
    """Why a value is coupled."""

    STATISTIC = enum.auto()
    ORDER = enum.auto()
    POSITIONS = enum.auto()
    NUMBER = enum.auto()
    PAIRS = enum.auto()
    RANDOM = enum.auto()
    LAYOUT = enum.auto()
    UNKNOWN = enum.auto()


@dataclasses.dataclass(frozen=True)
class Role:
    kind: Kind
    axis: int = 0
    """The axis that runs over the rows."""
    inner: int = 1
    """How many neighbours on that axis belong to one row, as after a reshape."""
    column: int | None = None
    """Of an array of indices: the one place on its last axis that holds the positions."""
    cause: Cause = Cause.UNKNOWN
    operation: str = ""
    line: str = ""
    """Where in the user's code it became coupled."""

    @property
    def is_shared(self) -> bool:
        return self.kind in (Kind.SHARED, Kind.ZERO)

    @property
    def has_rows(self) -> bool:
        return self.kind in (Kind.ROWS, Kind.FALSE, Kind.POSITIONS)

    def plain(self) -> "Role":
        """The role for an operation that has no use for what else is known of the value."""
        if self.kind is Kind.POSITIONS:
            return coupled(Cause.POSITIONS)
        if self.kind is Kind.FALSE:
            return Role(Kind.ROWS, self.axis, self.inner)
        return SHARED if self.kind is Kind.ZERO else self


SHARED, ZERO, SUM = Role(Kind.SHARED), Role(Kind.ZERO), Role(Kind.SUM)


def coupled(cause: Cause, operation: str = "") -> Role:
    return Role(Kind.COUPLED, cause=cause, operation=operation)


def either(one: Role, other: Role) -> Role:
    """The role of a value that may be either, as after a branch or in a loop."""
    if one == other:
        return one
    if {one.kind, other.kind} == {Kind.ZERO, Kind.SUM}:
        return SUM
    one, other = one.plain(), other.plain()
    if one == other or one.kind is Kind.COUPLED:
        return one
    return other if other.kind is Kind.COUPLED else coupled(Cause.STATISTIC)
