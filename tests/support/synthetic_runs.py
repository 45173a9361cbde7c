"""Runs with prescribed curves, created without a model."""

import numpy as np

from evals import Fact, FactSet
from evals.models.reply import ProbeReply
from evals.runs.summary import create_run

SLOW_DECAY = [[1, 1, 0]] * 8

FAST_DECAY = [[1, 0, 0]] * 8


def create_synthetic_run(
    name, values, mechanism="eviction", steps=(0, 1, 2), prompt_prefix="Fact", **settings
):
    """Return a run in which every metric equals `values`, of shape `[fact, step]`."""
    facts = FactSet.from_facts(
        Fact(f"{prompt_prefix} {index} is", ("so",)) for index in range(len(values))
    )
    metrics = ("accuracy", "probability", "whole_answer", "first_token")
    replies = [
        [ProbeReply(generation="", **dict.fromkeys(metrics, value)) for value in curve]
        for curve in np.asarray(values, float)
    ]
    return create_run(
        facts,
        list(steps),
        [fact_replies[-1] for fact_replies in replies],
        replies,
        hashes={"weights": "w"},
        mechanism=mechanism,
        name=name,
        seconds=1,
        settings=settings,
    )


def create_reply(probability, prediction=None):
    metrics = dict.fromkeys(("probability", "whole_answer", "first_token"), probability)
    return ProbeReply(accuracy=probability > 0.5, generation="", prediction=prediction, **metrics)


def create_facts_and_run(name, rows, mechanism="edit", **settings):
    """Return a fact set and its run. Each of `rows` is `(role, split, probability per step)`."""
    facts = FactSet.from_facts(
        Fact(f"Fact {index} is", "so", role=role, split=split)
        for index, (role, split, _) in enumerate(rows)
    )
    replies = [list(map(create_reply, probabilities)) for _, _, probabilities in rows]
    steps = list(range(len(replies[0])))
    before_replies = [create_reply(0.001)] * len(rows)
    record_fields = {"mechanism": mechanism, "name": name, "seconds": 1, "settings": settings}
    return facts, create_run(facts, steps, before_replies, replies, hashes={}, **record_fields)
