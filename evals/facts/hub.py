"""Loading of data sets from the Hugging Face hub."""

from typing import Any

from evals.config.hub_timeouts import clamp_hub_timeouts
from evals.errors import UserError


def load_hub_records(name: str, config: str | None, split: str) -> Any:
    """Return one split of the data set `name` as an iterable of dictionaries.

    Raises:
        UserError: If the optional `datasets` package is missing, or loading fails.
    """
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"downloading {name} needs an extra package; run pip install datasets, or specify "
            "local files"
        ) from None
    try:
        with clamp_hub_timeouts():
            return datasets.load_dataset(name, config, split=split)
    except Exception as error:
        raise UserError(
            f"cannot load {name} {config or ''} from the Hugging Face hub "
            f"({type(error).__name__}); check the name and your connection, or specify local files"
        ) from error
