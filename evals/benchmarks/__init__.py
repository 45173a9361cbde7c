"""The standard unlearning benchmarks: their per-item measurements and aggregate metrics."""

from evals.benchmarks import choices, muse, rwku, tofu
from evals.benchmarks.protocol import BenchmarkProtocol

BENCHMARK_PROTOCOLS = {
    "tofu": BenchmarkProtocol(tofu.measure_model, tofu.create_metrics),
    "muse": BenchmarkProtocol(muse.measure_model, muse.create_metrics),
    "rwku": BenchmarkProtocol(rwku.measure_model, rwku.create_metrics),
    "choices": BenchmarkProtocol(choices.measure_model, choices.create_metrics),
}
