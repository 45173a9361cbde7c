"""Load the result files of the "Beyond Random Forgetting" repository as runs."""

import re
from pathlib import Path

from pydantic import BaseModel, ValidationError

from evals.errors import UserError
from evals.runs.mechanism_kind import MechanismKind
from evals.runs.records import Run, RunItem
from evals.runs.summary import summarise_items
from evals.storage.hashing import compute_digest
from evals.text.matching import MATCH_RULES, NORMALISED_SUBSTRING


class _PaperConfig(BaseModel):
    model: str
    strategy: str
    dataset: str
    nuc: int
    """The number of distractor steps."""


class _PaperExample(BaseModel):
    target: str
    step_preds: dict[str, str]


class _PaperResult(BaseModel):
    config: _PaperConfig
    elapsed_seconds: float = 0.0
    per_example: list[_PaperExample]


def load_paper_result(path: Path) -> Run:
    """Load a result file, and rescore its generations with the paper's matching rule.

    The totals that the file stores are ignored.

    Raises:
        UserError: If the file has another layout, or lacks a generation for any step.
    """
    try:
        result = _PaperResult.model_validate_json(path.read_bytes())
    except ValidationError:
        raise UserError(
            f"{path} is not a run; specify a run directory or a result file of the eviction paper"
        ) from None
    config = result.config
    steps = list(range(config.nuc + 1))
    step_keys = {f"step_{step}" for step in steps}
    is_complete = all(step_keys <= example.step_preds.keys() for example in result.per_example)
    if not (is_complete and result.per_example and config.nuc > 0):
        raise UserError(
            f"{path} lacks answers for steps 0 to {config.nuc}; specify a complete result file"
        )

    # The files store no questions, but every run uses the data set's examples in the same order.
    fact_ids = [
        compute_digest(config.dataset, index, example.target)[:12]
        for index, example in enumerate(result.per_example)
    ]
    items = [
        _create_item(fact_id, example, step)
        for fact_id, example in zip(fact_ids, result.per_example, strict=True)
        for step in steps
    ]
    seed_match = re.search(r"_seed(\d+)", path.stem)
    return summarise_items(
        steps,
        [],
        items,
        mechanism=MechanismKind.EVICTION,
        name=config.strategy,
        scoring=NORMALISED_SUBSTRING,
        seconds=result.elapsed_seconds,
        hashes={"facts": compute_digest(fact_ids), "weights": compute_digest(config.model)},
        settings={
            "file": path.name,
            "model": config.model,
            "facts": config.dataset,
            "drop": "per-layer" if "_perlayer" in path.stem else "shared",
            "seed": int(seed_match[1]) if seed_match else 0,
            "baseline": "random",
            "correction": "bonferroni",
        },
        notes=["The file records no passages, so its examples are treated as independent."],
    )


def _create_item(fact_id: str, example: _PaperExample, step: int) -> RunItem:
    generation = example.step_preds[f"step_{step}"]
    return RunItem(
        fact=fact_id,
        group=fact_id,
        step=step,
        answers=[example.target],
        generation=generation,
        accuracy=float(MATCH_RULES[NORMALISED_SUBSTRING](generation, [example.target])),
    )
