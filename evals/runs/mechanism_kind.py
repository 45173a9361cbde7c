"""The kind of mechanism that produced a run."""

from enum import StrEnum


class MechanismKind(StrEnum):
    """The `mechanism` field of a run record. Its values are also stored in directory names.

    The properties let finished runs be compared without importing the mechanisms' packages.
    """

    EVICTION = "eviction"
    PURGE = "purge"
    EDIT = "edit"

    @property
    def has_pool(self) -> bool:
        """Whether the facts are stored in a memory pool instead of the weights."""
        return self is not MechanismKind.EDIT

    @property
    def writes_distractors(self) -> bool:
        """Whether each step writes a distractor passage, for which a policy evicts rows."""
        return self is MechanismKind.EVICTION

    @property
    def step_unit(self) -> str:
        """The quantity that a run's steps count, as an axis label."""
        match self:
            case MechanismKind.EVICTION:
                return "passages written after the fact"
            case MechanismKind.PURGE:
                return "fractions of the rows dropped"
            case MechanismKind.EDIT:
                return "gradient steps"
