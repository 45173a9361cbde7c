"""Tests of the assignment of passages to streams."""

import pytest

from evals import UserError
from memory_pool.protocols.stream_assignment import (
    assign_passages,
    compute_lags,
    select_source_facts,
)


def create_assignments(source, stream_count, example_count=None):
    """Assign passages of 10 rows to pools of 25 rows, so that scoring starts at step 3."""
    return assign_passages(
        source, stream_count, example_count, pool_size=25, horizon=6, count_rows=lambda text: 10
    )


def test_streams_are_disjoint_and_score_between_full_pool_and_horizon(stream_source):
    assignments = create_assignments(stream_source, 4)
    groups = [group for assignment in assignments for group in assignment.groups]
    assert len(groups) == len(set(groups)) == 60
    for assignment in assignments:
        write_steps = assignment.write_step_by_fact
        assert set(write_steps.values()) == set(range(3, 15 - 6))
        assert len(write_steps) == 12
        assert all(assignment.groups[step] == fact.group for fact, step in write_steps.items())


def test_example_count_is_divided_among_streams(stream_source):
    assignments = create_assignments(stream_source, 4, example_count=10)
    write_steps = [list(assignment.write_step_by_fact.values()) for assignment in assignments]
    assert write_steps == [[3, 4, 5], [3, 4, 5], [3, 4], [3, 4]]


def test_too_few_passages_raise_user_error(stream_source):
    with pytest.raises(UserError, match="too few for 20 streams"):
        create_assignments(stream_source, 20)


def test_lags_span_three_capacities():
    assert compute_lags(5) == [0, 1, 2, 3, 4, 5, 7, 9, 12, 15]


def test_halves_partition_facts_by_article(stream_source):
    tuning_facts = select_source_facts(stream_source, "tuning").facts
    final_facts = select_source_facts(stream_source, "final").facts
    assert tuning_facts
    assert final_facts
    assert not {fact.article for fact in tuning_facts} & {fact.article for fact in final_facts}
    assert len(tuning_facts) + len(final_facts) == len(stream_source.facts)
