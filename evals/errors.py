"""The exception for invalid user input."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Invalid input. The one-line message names the problem, its location and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


def create_unknown_name_error(
    kind: str, name: str, valid_names: Iterable[str], message_suffix: str = ""
) -> UserError:
    """Return the error for a `name` that is not in `valid_names`, suggesting the closest match."""
    names = list(valid_names)
    close_matches = get_close_matches(name, names, n=1)
    hint = f" (did you mean '{close_matches[0]}'?)" if close_matches else ""
    return UserError(
        f"unknown {kind} '{name}'{hint}; choose from {', '.join(names)}{message_suffix}"
    )
