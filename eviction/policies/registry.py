"""The registry of built-in eviction policies."""

from evals.config.registry import Registry
from eviction.policies.attention_based.attention import Attention
from eviction.policies.attention_based.expected_attention import ExpectedAttention
from eviction.policies.attention_based.heavy_hitters import HeavyHitters
from eviction.policies.attention_based.nacl import Nacl
from eviction.policies.attention_based.reconstruction import Reconstruction
from eviction.policies.content_based.fisher import Fisher
from eviction.policies.content_based.key_distinctness import KeyDistinctness
from eviction.policies.content_based.key_norm import KeyNorm
from eviction.policies.content_based.names_and_numbers import NamesAndNumbers
from eviction.policies.content_based.surprisal import Surprisal
from eviction.policies.content_based.surprise import Surprise
from eviction.policies.content_based.value_norm import ValueNorm
from eviction.policies.positional.age import Age
from eviction.policies.positional.fifo import Fifo
from eviction.policies.positional.oracle import Oracle
from eviction.policies.positional.random import Random
from eviction.policies.positional.sinks import Sinks
from eviction.policies.wrappers.hybrid import Hybrid
from eviction.policies.wrappers.layered import Layered
from eviction.policies.wrappers.noisy import Noisy
from eviction.policies.wrappers.sampled import Sampled
from eviction.policy import Policy

POLICIES: Registry[Policy] = Registry(
    "policy",
    Policy,
    {
        "random": Random,
        "fifo": Fifo,
        "attention": Attention,
        "age": Age,
        "surprise": Surprise,
        "fisher": Fisher,
        "hybrid": Hybrid,
        "key-norm": KeyNorm,
        "key-distinctness": KeyDistinctness,
        "sinks": Sinks,
        "heavy-hitters": HeavyHitters,
        "expected-attention": ExpectedAttention,
        "nacl": Nacl,
        "names-and-numbers": NamesAndNumbers,
        "surprisal": Surprisal,
        "value-norm": ValueNorm,
        "reconstruction": Reconstruction,
        "sampled": Sampled,
        "layered": Layered,
        "oracle": Oracle,
    },
    wrapper_class=Noisy,
)
"""The built-in eviction policies by name."""
