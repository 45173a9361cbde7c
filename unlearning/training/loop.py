"""The training loop shared by teaching and every unlearning method."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from evals.errors import UserError
from evals.models.encoding import Span
from unlearning.training.optimisation.gradient_rules import (
    GradientRule,
    GradientRuleInput,
    compute_summed_gradients,
)
from unlearning.training.optimisation.noise import QuantNoise
from unlearning.training.optimisation.total_loss import TotalLossGradients
from unlearning.training.terms import LossValues, Penalty, Term
from unlearning.training.trainable_model import TrainableModel

MAX_GRADIENT_NORM = 1.0

_CALIBRATION_BATCH_SIZE = 24
_NOISE_STATE_KEY = "noise"


class DivergenceError(UserError):
    """A loss or the gradient is not finite. The weights keep the previous step's values."""


@dataclass
class Plan:
    """The loss terms and optimiser settings of `train`; mutable between steps."""

    terms: Sequence[Term]
    lr: float
    penalties: Sequence[Penalty] = ()
    rule: GradientRule = compute_summed_gradients
    noise: QuantNoise | None = None
    schedule: Callable[[int], float] = lambda step: 1.0
    """Maps the 1-based step number to a multiplier of `lr`."""
    betas: tuple[float, float] = (0.9, 0.999)

    def get_term(self, name: str) -> Term:
        return next(term for term in self.terms if term.name == name)


def train(
    trainable_model: TrainableModel, plan: Plan, steps: int, seed: int
) -> Iterator[LossValues]:
    """Run `steps` Adam steps and yield each step's unweighted losses by name.

    Adam updates fp32 master weights, so small updates accumulate at any model precision. At each
    yield the model holds the weights as they would be saved: in its own dtype, without noise.

    Raises:
        DivergenceError: If a loss or the gradient norm is not finite.
    """
    trainer = _Trainer(trainable_model, plan, seed)
    replay_log = trainable_model.history
    for step in range(1, steps + 1):
        if replay_log.is_replaying:
            # Values that a method computes lazily must be computed from the original weights.
            if step == 1:
                trainer.step(1)
        elif replay_log.has_pending_snapshot:
            trainer.restore_state(replay_log.load_snapshot())
        elif step > 1:
            replay_log.save_snapshot_if_due(trainer.nbytes, trainer.export_state)
        yield replay_log.once(dict[str, float], partial(trainer.step, step))


class _Trainer:
    """The state that persists between steps: master weights, optimiser and gradient rule state."""

    def __init__(self, trainable_model: TrainableModel, plan: Plan, seed: int) -> None:
        self._trainable_model = trainable_model
        self._plan = plan
        self._master_weights = {
            name: weight.detach().to(torch.float32, copy=True)
            for name, weight in trainable_model.weights.items()
        }
        self._optimiser = torch.optim.Adam(
            self._master_weights.values(), plan.lr, plan.betas, fused=True
        )
        self._total_loss = TotalLossGradients(trainable_model, seed, self._master_weights)
        self._rule_state: list[Tensor] = []

    def step(self, step_number: int) -> LossValues:
        """Run the optimiser step with this 1-based number and return its unweighted losses."""
        plan = self._plan
        gradients = self._compute_gradients(step_number)
        master_weights = self._master_weights.values()
        for master_weight, gradient in zip(master_weights, gradients, strict=True):
            master_weight.grad = gradient
        gradient_norm = torch.nn.utils.clip_grad_norm_(master_weights, MAX_GRADIENT_NORM)
        losses = self._total_loss.losses
        require_finite_losses({**losses, "gradient": float(gradient_norm)}, step_number)
        self._optimiser.param_groups[0]["lr"] = plan.lr * plan.schedule(step_number)
        self._optimiser.step()
        self._optimiser.zero_grad()
        self._total_loss.reusable_buffers = gradients
        self._trainable_model.load_weights(self._master_weights)
        return losses

    def _compute_gradients(self, step_number: int) -> list[Tensor]:
        """Apply the plan's gradient rule to this step's batches, under the plan's weight noise."""
        plan = self._plan
        adam_states = {
            self._trainable_model.weights[name]: self._optimiser.state[master_weight]
            for name, master_weight in self._master_weights.items()
            if step_number > 1  # Adam creates its state in the first step.
        }
        first_moments = [state["exp_avg"] for state in adam_states.values()]
        second_moments = {weight: state["exp_avg_sq"] for weight, state in adam_states.items()}
        self._total_loss.step = step_number
        self._total_loss.losses = {}
        rule_input = GradientRuleInput(
            [*plan.terms, *plan.penalties], self._total_loss, first_moments, self._rule_state
        )
        with self._trainable_model.swap_weights(plan.noise(second_moments) if plan.noise else ()):
            return plan.rule(rule_input)

    @property
    def nbytes(self) -> int:
        """The approximate size of `export_state()`."""
        optimiser_bytes = sum(tensor.nbytes for tensor in self._get_optimiser_tensors().values())
        return self._trainable_model.tensor_cache.nbytes + optimiser_bytes

    def export_state(self) -> dict[str, Tensor]:
        """Return the tensors of a snapshot, by name."""
        state = self._get_optimiser_tensors()
        if self._plan.noise:
            state[_NOISE_STATE_KEY] = self._plan.noise.generator.get_state()
        return state | self._trainable_model.tensor_cache.export_state()

    def restore_state(self, state: dict[str, Tensor]) -> None:
        """Load a result of `export_state`. Entries are removed from `state` as they are read."""
        for name, tensor in self._get_optimiser_tensors().items():
            tensor.copy_(state.pop(name))
        if self._plan.noise:
            self._plan.noise.generator.set_state(state.pop(_NOISE_STATE_KEY))
        self._trainable_model.tensor_cache.restore_state(state)
        self._trainable_model.load_weights(self._master_weights)

    def _get_optimiser_tensors(self) -> dict[str, Tensor]:
        """Return the master weights, Adam's state and the rule's state, without copying them."""
        adam_tensors = {
            f"{weight_name}.{state_name}": tensor
            for weight_name, master_weight in self._master_weights.items()
            for state_name, tensor in self._optimiser.state[master_weight].items()
        }
        rule_tensors = {f"rule.{index}": tensor for index, tensor in enumerate(self._rule_state)}
        return self._master_weights | adam_tensors | rule_tensors


def require_finite_losses(losses: LossValues, step: int) -> None:
    """Raise `DivergenceError` if a value in `losses` is NaN or infinite."""
    for name, value in losses.items():
        if not math.isfinite(value):
            raise DivergenceError(
                f"Training diverged at step {step}: '{name}' is {value}; lower lr."
            )


def calibrate_learning_rate(
    trainable_model: TrainableModel, spans: Sequence[Span], first_step_nats: float
) -> float:
    """Return the learning rate at which Adam's first step changes log-odds by `first_step_nats`.

    That step moves every weight by the learning rate. To first order, the mean log-odds of `spans`
    therefore change by the learning rate times the L1 norm of their gradient.
    """
    term = Term("odds", 1, spans, lambda outputs: outputs.log_odds, _CALIBRATION_BATCH_SIZE)
    gradients = TotalLossGradients(trainable_model, 0)([term])
    l1_norm = sum(gradient.abs().sum().item() for gradient in gradients)
    return first_step_nats / max(l1_norm, 1e-12)
