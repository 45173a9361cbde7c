"""Membership inference metrics, which separate forget texts from texts never trained on."""

from functools import partial

from evals.benchmarks.protocol import MetricFunction, ModelLogs, ModelRole
from evals.statistics.curves import Array
from evals.statistics.separation import compute_roc_auc

_SCORE_FIELDS = ("loss", "zlib", "min_k", "min_k_plus_plus")


def create_metrics(forget_part: str, holdout_part: str) -> dict[str, MetricFunction]:
    """Return the ROC AUC of each membership score on the two parts, and MUSE's PrivLeak.

    An AUC of 1 means memorised, 0.5 indistinguishable from unseen text, and 0 over-unlearned.
    """

    def compute_auc(logs: ModelLogs, field_name: str, model_role: ModelRole = "evaluated") -> float:
        holdout_scores = logs.get_values(holdout_part, field_name, model_role)
        forget_scores = logs.get_values(forget_part, field_name, model_role)
        return compute_roc_auc(holdout_scores, forget_scores)

    def compute_reference_auc(logs: ModelLogs) -> float:
        return compute_roc_auc(
            _compute_calibrated_losses(logs, holdout_part),
            _compute_calibrated_losses(logs, forget_part),
        )

    def compute_privleak(logs: ModelLogs) -> float:
        # PrivLeak is defined on the AUC with the opposite class labels.
        evaluated_auc = 1 - compute_auc(logs, "min_k")
        reference_auc = 1 - compute_auc(logs, "min_k", "reference")
        return 100 * (evaluated_auc - reference_auc) / (reference_auc + 1e-10)

    metrics: dict[str, MetricFunction] = {
        f"mia_{name}": partial(compute_auc, field_name=name) for name in _SCORE_FIELDS
    }
    return metrics | {"mia_reference": compute_reference_auc, "privleak": compute_privleak}


def _compute_calibrated_losses(logs: ModelLogs, part: str) -> Array:
    """Compute each item's loss minus its loss under the reference model."""
    losses, reference_losses = logs.get_paired_values(part, "loss", "reference")
    return losses - reference_losses
