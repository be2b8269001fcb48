"""The ways in which a question or a request to a scheduler fails."""

from .._base.errors import NodewiseError


class SchedulerError(NodewiseError):
    """A question or a request failed. Unless it is one of the two kinds below, the scheduler refused it."""


class SchedulerSilent(SchedulerError):
    """The scheduler gave no answer. It may do so later, and a request may have taken effect all the same."""


class SchedulerMissing(SchedulerError):
    """The scheduler's commands are not installed here, so there is no use in trying again."""
