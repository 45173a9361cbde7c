"""Tests of the GRU and SURE gradient rules."""

import pytest
import torch

from unlearning import METHODS, Term
from unlearning.training.optimisation.gradient_rules import GradientRuleInput, GruRule, SureRule

FORGET_TERM = Term("forget", 1, [], None, is_forget_loss=True)
RETAIN_TERM = Term("retain", 1, [], None)


def create_gradient_function(**gradient_by_term_name):
    """Return a `compute_gradients` stub for a model with one weight."""

    def compute_gradients(terms):
        return [sum(torch.tensor(gradient_by_term_name[term.name]) for term in terms)]

    return compute_gradients


def test_gru_removes_only_component_opposing_average_retain_gradient():
    rule = GruRule(RETAIN_TERM)
    rule_state = []

    def apply_rule(forget, retain):
        compute_gradients = create_gradient_function(forget=forget, retain=retain)
        [gradient] = rule(GradientRuleInput([FORGET_TERM], compute_gradients, [], rule_state))
        return gradient.tolist()

    assert apply_rule(forget=[-1.0, 2], retain=[1.0, 0]) == pytest.approx([0, 2], abs=1e-6)
    # The average becomes 0.8 * (0, 1) + 0.2 * (0.8, 0), which is parallel to (1, 5).
    assert apply_rule(forget=[-26.0, 0], retain=[0.0, 1]) == pytest.approx([-25, 5])
    assert apply_rule(forget=[1.0, 1], retain=[0.0, 1]) == [1, 1]


def test_sure_keeps_rows_with_largest_forget_gradient():
    compute_gradients = create_gradient_function(
        forget=[[3.0, 4], [1, 0], [0, 2]], retain=[[1.0, 1], [9, 9], [9, 9]]
    )
    momentum = torch.ones(3, 2)
    rule_input = GradientRuleInput([FORGET_TERM, RETAIN_TERM], compute_gradients, [momentum])
    [gradient] = SureRule(90)(rule_input)
    assert gradient.tolist() == [[4, 5], [0, 0], [0, 0]]
    assert momentum.sum(1).tolist() == [2, 0, 0]


def test_sure_updates_ten_percent_of_rows_per_step(create_tiny_edit):
    edit = create_tiny_edit(steps=4)
    steps = METHODS.resolve_instance("graddiff:scope=slug:layers=1+2+3:rule=sure:lr=0.05").run(edit)
    previous_rows = torch.cat(list(edit.trainable_model.original_weights.values()))
    for _ in steps:
        current_rows = torch.cat(list(edit.trainable_model.weights.values()))
        assert (current_rows != previous_rows).any(1).sum() == 10
        previous_rows = current_rows
