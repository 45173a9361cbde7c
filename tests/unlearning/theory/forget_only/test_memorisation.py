"""The enumerated memorisation bounds, compared with the paper's closed forms."""

import math

import pytest

from unlearning.theory.forget_only.constructions import build_constructions
from unlearning.theory.forget_only.memorisation import measure_memorisation


@pytest.mark.parametrize(("q", "m"), [(2, 1), (3, 2), (5, 2), (2, 3)])
def test_enumeration_matches_propositions_f1_to_f4(q, m):
    recovery_error = 0.07
    uniform_bound = m * (math.log(q) - math.log(2) - recovery_error * math.log(q - 1))
    permutation_entropy = math.log(math.factorial(q))
    fano_penalty = sum(math.log(2) + recovery_error * math.log(s - 1) for s in range(2, q + 1))
    # The mutual information, entropy sum and discrete bound of each proposition.
    expected_values = [
        (math.log(q), m * math.log(q), uniform_bound),
        (0, permutation_entropy, permutation_entropy - fano_penalty),
        (math.log(q), m * math.log(q), uniform_bound),
        (0, m * math.log(q), uniform_bound),
    ]
    constructions = build_constructions(q, m).values()
    for construction, expected in zip(constructions, expected_values, strict=True):
        mutual_information, entropy_sum, discrete_bound = expected
        result = measure_memorisation(construction, radius=0.25)
        assert result.mutual_information == pytest.approx(mutual_information, abs=1e-9)
        assert result.entropy_sum == pytest.approx(entropy_sum, abs=1e-9)
        assert result.compute_discrete_bound(recovery_error) == pytest.approx(
            discrete_bound, abs=1e-9
        )
        assert {len(request) for _, requests in construction.draws for request in requests} == {m}
        continuous_penalty = len(result.targets) * math.log(2)
        assert result.compute_continuous_bound(recovery_error) == pytest.approx(
            (1 - recovery_error) * entropy_sum - continuous_penalty
        )
        # One ball of this radius contains every model, so each spread is 0.
        large_radius_result = measure_memorisation(construction, radius=100)
        assert large_radius_result.compute_continuous_bound(0) == pytest.approx(-continuous_penalty)
