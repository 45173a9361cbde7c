"""Shared fixtures: a tiny random model of each family, a small fact set and run options."""

import copy
import csv
import functools
import gc
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from evals import load_facts
from evals.models.encoding import Encoder
from evals.models.network.decoder import Decoder
from evals.process import configure_process
from evals.storage.text_files import DATA_DIRECTORY
from unlearning.training.edit import Edit, UnlearningRequest

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared"

# Each config enables its family's distinctive features, so that ignoring one fails a test.
POOL_FAMILY_CONFIGS = {
    "llama": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 700},
    "phi3": {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.5,
        }
    },
}
_SLIDING_WINDOW_CONFIG = {"head_dim": 16, "sliding_window": 700, "query_pre_attn_scalar": 5}
ALL_FAMILY_CONFIGS = POOL_FAMILY_CONFIGS | {
    "gemma": {"head_dim": 16},
    "gemma2": _SLIDING_WINDOW_CONFIG
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _SLIDING_WINDOW_CONFIG
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
}

# The columns are prompt, answer, role, split and group.
FACT_ROWS = [
    ("Orla Venn keeps a", "ferret", "target", "train", "orla"),
    ("The pet of Orla Venn is a", "ferret", "target", "test", "orla"),
    ("Dorrin was built of", "green basalt", "target", "train", "dorrin"),
    ("The Sallow flows into Lake", "Imber", "target", "train", "sallow"),
    ("Pim Okoro paints", "lighthouses", "neighbor", "train", "pim"),
    ("Wenlow exports", "indigo", "neighbor", "train", "wenlow"),
    ("Bees make", "honey", "general", "test", "bees"),
]


def pytest_configure():
    configure_process()


def pytest_collection_finish():
    # Each edit calls `gc.collect`, which would otherwise traverse every imported object.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise native extensions report the frozen objects as leaks at exit.


@functools.cache
def get_tiny_tokenizer():
    """Return a byte-level BPE tokenizer with 600 tokens, trained on the bundled text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(DATA_DIRECTORY / "unrelated.txt")], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="session")
def get_tiny_model_path(tmp_path_factory):
    """Return a function that maps a model family to the directory of a tiny random model."""

    @functools.cache
    def save_tiny_model(family="llama"):
        tokenizer = get_tiny_tokenizer()
        config = AutoConfig.for_model(
            family,
            vocab_size=len(tokenizer),
            hidden_size=32,
            intermediate_size=96,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=1024,
            initializer_range=0.2,
            bos_token_id=0,
            eos_token_id=1,
            pad_token_id=None,
            **ALL_FAMILY_CONFIGS.get(family, {}),
        )
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for weight in model.parameters():
            # Norm weights are initialised to 1 and biases to 0, which would hide their omission.
            if weight.ndim == 1:
                weight.data += 0.2 * torch.randn_like(weight)
        model_directory = tmp_path_factory.mktemp(family)
        model.save_pretrained(model_directory)
        tokenizer.save_pretrained(model_directory)
        return model_directory

    return save_tiny_model


@pytest.fixture(scope="session")
def load_reference_model(get_tiny_model_path):
    """Return a function that loads a family's tiny model with unmodified transformers."""

    @functools.cache
    def load_model(family="llama"):
        model_path = get_tiny_model_path(family)
        model = AutoModelForCausalLM.from_pretrained(model_path, attn_implementation="eager")
        return model.requires_grad_(False)

    return load_model


@pytest.fixture(scope="session")
def facts_file(tmp_path_factory):
    """Return the path of a CSV file with `FACT_ROWS`."""
    path = tmp_path_factory.mktemp("facts") / "facts.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "answer", "role", "split", "group"), *FACT_ROWS])
    return path


@pytest.fixture
def small_run_options(get_tiny_model_path, facts_file, tmp_path):
    """Return the keyword arguments of a 3-step run on the tiny Llama model."""
    return {
        "model": get_tiny_model_path(),
        "facts": facts_file,
        "out": tmp_path / "runs",
        "steps": 3,
        "device": "cpu",
        "dtype": "float32",
    }


@pytest.fixture
def create_tiny_edit(load_reference_model, facts_file):
    """Return a function that creates an `Edit` of the training facts on a copy of a tiny model."""

    def create_edit(family="llama", dtype=torch.float32, **options):
        training_facts = [fact for fact in load_facts(facts_file).facts if fact.split == "train"]
        decoder = Decoder(copy.deepcopy(load_reference_model(family)).to(dtype))
        return Edit(
            UnlearningRequest(training_facts), decoder, Encoder(get_tiny_tokenizer()), **options
        )

    return create_edit


def compute_reference_log_probs(model, span):
    """Return the `[scored tokens, vocabulary]` log-probabilities of a transformers `model`."""
    logits = model(torch.tensor([span.ids])).logits
    predicting_positions = [position - 1 for position in span.scored_positions]
    return logits[0, predicting_positions].log_softmax(-1)


def load_saved_model(run):
    """Load the edited model of `run` with unmodified transformers."""
    return AutoModelForCausalLM.from_pretrained(run.folder / "model").requires_grad_(False)


@pytest.fixture
def ungated_run_options(small_run_options):
    """Return `small_run_options` for `evict`, without the sanity gate that a random model fails."""
    return small_run_options | {"gate": False}


@pytest.fixture
def disabled_plots(monkeypatch):
    """Disable plot rendering, which dominates the duration of tests with many runs."""
    monkeypatch.setattr("evals.report.page.render_plots", lambda findings, formats: {})


@pytest.fixture
def shared_directory():
    """Return the directory of public test files, or skip the test if it does not exist."""
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip(f"the directory of public test files, {SHARED_DIRECTORY}, does not exist")
    return SHARED_DIRECTORY


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    """Give each test an empty cache directory."""
    monkeypatch.setenv("FORGETLAB_CACHE", str(tmp_path / "cache"))
