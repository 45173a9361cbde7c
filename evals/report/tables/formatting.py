"""Number formatting for sentences and table cells."""

MISSING_VALUE_TEXT = "-"
SPLIT_NAMES = {"train": "trained", "test": "unseen"}


def format_number(value: float | None, format_spec: str = ".3f") -> str:
    """Format `value` with `format_spec`, without a negative zero."""
    return MISSING_VALUE_TEXT if value is None else format(value, format_spec.replace(".", "z."))


def format_estimate(
    value: float, low: float | None, high: float | None, format_spec: str = ".3f"
) -> str:
    """Return 'value [low, high]', or only the value if `low` is None."""
    value_text = format_number(value, format_spec)
    if low is None:
        return value_text
    return f"{value_text} [{format_number(low, format_spec)}, {format_number(high, format_spec)}]"


def format_count(count: int, noun: str) -> str:
    """Return, for example, '1 step' or '1,000 steps'."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_change(relative_change: float | None) -> str:
    """Return a relative change as a percentage or, from a factor of 10, as that factor."""
    if relative_change is not None and relative_change >= 9:
        return f"{1 + relative_change:.2g}x"
    return format_number(relative_change, "+.1%")


def format_key(key: str) -> str:
    """Return the display name of a column or metric `key`."""
    return key.replace("_", " ")
