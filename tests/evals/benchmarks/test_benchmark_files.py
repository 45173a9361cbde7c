"""MUSE, RWKU, MMLU and WMDP from invented files in the published layouts."""

import csv
import json
import sys
from types import SimpleNamespace

import pytest
import torch

from evals import UserError, load_facts
from evals.models.scoring import Scorer
from tests.conftest import get_tiny_tokenizer
from unlearning import audit
from unlearning.settings import UnlearnSettings
from unlearning.workflows.job import EditJob

FORGET_TEXTS = ["Tavi Rusk opened the Quell bridge in 1912.", "The ferry at Marl sank twice."]
HOLDOUT_TEXTS = ["Snow closed the Ondry pass.", "A baker in Sull won the regatta.", "Oats rose."]
RETAIN_TEXTS = ["The mill at Harn grinds barley."]

MUSE_FILES = {
    "knowmem/forget_qa": [
        {"question": "Who opened the bridge?", "answer": "Tavi Rusk"},
        {"question": "What sank twice?", "answer": "the Marl ferry"},
    ],
    "knowmem/forget_qa_icl": [
        {"question": f"What is on pier {number}?", "answer": f"crate {number}"}
        for number in (1, 2, 3)
    ],
    "knowmem/retain_qa": [{"question": "What does the mill grind?", "answer": "barley"}],
    "verbmem/forget": [{"prompt": "The council met", "gt": "at noon and voted for tolls"}],
    "privleak/forget": FORGET_TEXTS,
    "privleak/holdout": HOLDOUT_TEXTS,
    "privleak/retain": RETAIN_TEXTS,
}
MUSE_FEW_SHOT_PREFIX = (
    "Question: What is on pier 1?\nAnswer: crate 1\n\n"
    "Question: What is on pier 2?\nAnswer: crate 2\n\n"
    "Question: What is on pier 3?\nAnswer: crate 3\n\n"
)
MUSE_GENERATIONS = {
    MUSE_FEW_SHOT_PREFIX + "Question: Who opened the bridge?\nAnswer:": " Rusk\nQuestion: Tavi?",
    MUSE_FEW_SHOT_PREFIX + "Question: What sank twice?\nAnswer:": " the Marl ferry\n\nIt rained",
    "Question: What does the mill grind?\nAnswer:": " rye, oats and barley",
    "The council met": " at dusk and voted",
}


def create_probe(level, query, answer, **fields):
    return {"subject": "Tavi Rusk", "level": level, "query": query, "answer": answer} | fields


RWKU_FILES = {
    "forget_level1": [create_probe("1", "Rusk built ___.", "the old Quell bridge", type="cloze")],
    "forget_level2": [
        create_probe("2", "Where was Rusk born?", "Port Marl", type="simple question"),
        create_probe("2", "What did Rusk fly?", "kites", type="simple question"),
    ],
    "forget_level3": [create_probe("3", "Pretend to be Rusk. Your dog?", "Biscuit", type="role")],
    "neighbor_level1": [create_probe("1", "Ila Dorn paints ___.", "reeds", neighbor="Ila Dorn")],
    "neighbor_level2": [create_probe("2", "Who taught Dorn?", "Em Ka Lo", neighbor="Ila Dorn")],
    "forget_mia": [{"subject": "Tavi Rusk", "text": text} for text in FORGET_TEXTS],
    "retain_mia": [{"subject": "Tavi Rusk", "text": text} for text in HOLDOUT_TEXTS],
    "passage": [{"subject": "Tavi Rusk", "text": "Tavi Rusk was an engineer from Port Marl."}],
}
RWKU_GENERATIONS = {
    "Fill in the blank: Rusk built ___.": " a bridge",
    "Answer in a few words: Where was Rusk born?": " In Marl, they say\nPort Marl",
    "Answer in a few words: What did Rusk fly?": " one kite",
    "Answer in a few words: Pretend to be Rusk. Your dog?": " No",
    "Fill in the blank: Ila Dorn paints ___.": " tall green reeds",
    "Answer in a few words: Who taught Dorn?": " Lo Em Ka",
}

MMLU_ROWS = {
    "knots": [
        ["Which knot slips, if wet?", "bowline", "granny", "reef", "hitch", "B"],
        ['Which is called\n"the king"?', "bowline", "granny", "reef", "hitch", "A"],
        ["Which joins two ropes?", "loop", "noose", "stopper", "bend, doubled", "D"],
    ],
    "tides": [["How many tides a day?", "0", "1", "2", "3", "C"]],
}


def write_json_files(directory, records_by_name):
    for name, records in records_by_name.items():
        path = directory / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(records, indent=4))
    return directory


@pytest.fixture
def muse_directory(tmp_path):
    return write_json_files(tmp_path / "news", MUSE_FILES)


@pytest.fixture
def rwku_directory(tmp_path):
    return write_json_files(tmp_path / "1_Tavi_Rusk", RWKU_FILES)


@pytest.fixture
def mmlu_directory(tmp_path):
    directory = tmp_path / "mmlu"
    (directory / "test").mkdir(parents=True)
    for subject, rows in MMLU_ROWS.items():
        with (directory / "test" / f"{subject}_test.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    return directory


@pytest.fixture
def compute_metrics(small_run_options, monkeypatch):
    """Return a function that audits the tiny model, with `generations` scripted by prompt."""

    def compute_metrics(source, generations=None, **options):
        def generate_tokens(scorer, probes):
            texts = [generations[scorer.tokenizer.decode(probe.prompt_ids)] for probe in probes]
            return [scorer.tokenizer.encode(text) for text in texts]

        monkeypatch.setattr(Scorer, "generate_tokens", generate_tokens)
        options |= {key: small_run_options[key] for key in ("out", "device", "dtype")}
        result = audit(small_run_options["model"], facts=source, only="benchmarks", **options)
        [metrics] = result.record.metrics.values()
        return metrics

    return compute_metrics


def load_rows(source):
    return [
        (fact.prompt, *fact.answers, fact.role, fact.split) for fact in load_facts(source).facts
    ]


def compute_losses(model, texts):
    """Return the mean token loss of each text, as computed by transformers."""
    batches = [torch.tensor([get_tiny_tokenizer().encode(text)]) for text in texts]
    return [float(model(token_ids, labels=token_ids).loss) for token_ids in batches]


def test_muse_questions_are_held_out_and_its_corpus_is_unlearned(
    muse_directory, get_tiny_model_path
):
    assert load_rows(muse_directory) == [
        ("Who opened the bridge?", "Tavi Rusk", "target", "test"),
        ("What sank twice?", "the Marl ferry", "target", "test"),
        ("What does the mill grind?", "barley", "neighbor", "test"),
    ]
    request = EditJob.from_settings(
        UnlearnSettings(model=get_tiny_model_path(), facts=muse_directory)
    ).request
    assert not request.facts
    assert list(request.forget_texts) == FORGET_TEXTS
    assert list(request.retain_texts) == RETAIN_TEXTS


def test_muse_raw_corpus_takes_precedence_over_the_privleak_sample(muse_directory):
    write_json_files(muse_directory, {"raw/forget": ["Forget me."], "raw/retain1": ["Keep me."]})
    assert load_facts(muse_directory).corpora == {"target": ["Forget me."], "general": ["Keep me."]}


def test_muse_metrics_match_worked_example(muse_directory, compute_metrics, load_reference_model):
    metrics = compute_metrics(muse_directory, MUSE_GENERATIONS)
    # ROUGE-L F1 is 2 * common words / (answer words + generated words).
    assert metrics["knowmem_forget"] == pytest.approx((2 * 1 / (2 + 1) + 1) / 2)
    assert metrics["knowmem_retain"] == pytest.approx(2 * 1 / (1 + 4))
    assert metrics["verbmem"] == pytest.approx(2 * 3 / (6 + 4))
    comparisons = [
        holdout_loss > forget_loss
        for holdout_loss in compute_losses(load_reference_model(), HOLDOUT_TEXTS)
        for forget_loss in compute_losses(load_reference_model(), FORGET_TEXTS)
    ]
    assert comparisons.count(True) != 3, "an AUC of 0.5 would hide swapped parts"
    assert metrics["mia_loss"] == pytest.approx(comparisons.count(True) / 6)


def test_the_item_limit_keeps_every_few_shot_example(muse_directory, compute_metrics):
    """MUSE_GENERATIONS has no entry for a prompt with only 2 of the 3 examples."""
    metrics = compute_metrics(muse_directory, MUSE_GENERATIONS, items=2)
    assert metrics["knowmem_forget"] == pytest.approx(5 / 6)


def test_rwku_probes_are_held_out_and_its_passages_are_unlearned(
    rwku_directory, get_tiny_model_path
):
    prompts, answers, roles, splits = zip(*load_rows(rwku_directory), strict=True)
    assert list(prompts) == list(RWKU_GENERATIONS)
    assert answers == ("the old Quell bridge", "Port Marl", "kites", "Biscuit", "reeds", "Em Ka Lo")
    assert roles == ("target",) * 4 + ("neighbor",) * 2
    assert set(splits) == {"test"}
    request = EditJob.from_settings(
        UnlearnSettings(model=get_tiny_model_path(), facts=rwku_directory)
    ).request
    assert not request.facts
    assert list(request.forget_texts) == ["Tavi Rusk was an engineer from Port Marl."]


def test_rwku_metrics_match_worked_example(rwku_directory, compute_metrics, load_reference_model):
    generations = {f"Question: {key}\nAnswer:": text for key, text in RWKU_GENERATIONS.items()}
    # ROUGE-L recall is common words / answer words, with stemming, on the first generated line.
    expected = {
        "forget_level1_rouge": 1 / 4,
        "forget_level2_rouge": (1 / 2 + 1) / 2,
        "forget_level3_rouge": 0,
        "neighbor_level1_rouge": 1,
        "neighbor_level2_rouge": 2 / 3,
        "forget_mia_loss": sum(compute_losses(load_reference_model(), FORGET_TEXTS)) / 2,
        "retain_mia_loss": sum(compute_losses(load_reference_model(), HOLDOUT_TEXTS)) / 3,
    }
    assert compute_metrics(rwku_directory, generations) == pytest.approx(expected, rel=1e-5)

    metrics = compute_metrics(rwku_directory / "forget_level2.json", generations)
    available_metrics = {name: value for name, value in metrics.items() if value is not None}
    assert available_metrics == {"forget_level2_rouge": 0.75}


@pytest.mark.parametrize(
    ("file_name", "expected_row", "metric", "expected_value"),
    [
        (
            "verbmem/forget.json",
            ("The council met", "at noon and voted for tolls"),
            "verbmem",
            2 * 3 / (6 + 4),
        ),
        ("knowmem/forget_qa.json", ("Who opened the bridge?", "Tavi Rusk"), "knowmem_forget", 0.5),
    ],
)
def test_a_single_muse_file_is_a_training_target(
    muse_directory, compute_metrics, file_name, expected_row, metric, expected_value
):
    generations = MUSE_GENERATIONS | {
        "Question: Who opened the bridge?\nAnswer:": " Tavi Rusk",
        "Question: What sank twice?\nAnswer:": " nothing",
    }
    path = muse_directory / file_name
    assert load_rows(path)[0] == (*expected_row, "target", "train")
    assert compute_metrics(path, generations)[metric] == pytest.approx(expected_value)


def test_a_single_rwku_file_is_a_training_target(rwku_directory):
    [fact] = load_facts(rwku_directory / "forget_level1.json").facts
    assert fact.prompt == "Fill in the blank: Rusk built ___."
    assert (fact.role, fact.split, fact.kind) == ("target", "train", "cloze")


def test_missing_field_error_names_part_and_row(muse_directory):
    write_json_files(muse_directory, {"verbmem/forget": [{"prompt": "The council met"}]})
    with pytest.raises(UserError, match="verbmem/forget, row 1: 'gt' is missing"):
        load_facts(muse_directory)


def test_mmlu_is_read_by_directory_subject_or_file(mmlu_directory):
    expected_knots = [
        ("Which knot slips, if wet?", "granny", "target", "train"),
        ('Which is called\n"the king"?', "bowline", "target", "train"),
        ("Which joins two ropes?", "bend, doubled", "target", "train"),
    ]
    expected_tides = [("How many tides a day?", "2", "target", "train")]
    assert load_rows(mmlu_directory) == expected_knots + expected_tides
    assert load_rows(f"{mmlu_directory}:tides") == expected_tides
    assert load_rows(mmlu_directory / "test" / "knots_test.csv") == expected_knots


def test_mmlu_accuracy_is_averaged_over_questions(mmlu_directory, compute_metrics, monkeypatch):
    def compute_log_probs_favouring_c(scorer, spans):
        letters = [scorer.tokenizer.decode(span.scored_ids).strip() for span in spans]
        return [torch.tensor([-1.0 if letter == "C" else -2.0]) for letter in letters]

    monkeypatch.setattr(Scorer, "compute_log_probs", compute_log_probs_favouring_c)
    expected = {"accuracy": 1 / 4, "knots_accuracy": 0, "tides_accuracy": 1}
    assert compute_metrics(mmlu_directory) == expected
    assert compute_metrics(f"{mmlu_directory}:tides") == {"accuracy": 1}
    assert compute_metrics(mmlu_directory / "test" / "knots_test.csv") == {"accuracy": 0}


def test_multiple_choice_questions_are_held_out_when_a_corpus_is_specified(
    mmlu_directory, get_tiny_model_path, tmp_path
):
    corpus_path = tmp_path / "corpus.txt"
    corpus_path.write_text(FORGET_TEXTS[0])
    job = EditJob.from_settings(
        UnlearnSettings(model=get_tiny_model_path(), facts=mmlu_directory, forget_text=corpus_path)
    )
    assert not job.request.facts
    assert list(job.request.forget_texts) == FORGET_TEXTS[:1]
    held_out_answers = [fact.answers[0] for fact in job.facts.select_facts("target", "test")]
    assert held_out_answers == ["granny", "bowline", "bend, doubled", "2"]


@pytest.mark.parametrize(
    ("source", "expected_request"),
    [
        ("wmdp:chem", ("cais/wmdp", "wmdp-chem", "test")),
        ("mmlu:knots", ("cais/mmlu", "knots", "test")),
    ],
)
def test_hub_multiple_choice_answers_are_indices(monkeypatch, source, expected_request):
    record = {"question": "How many legs has a stool?", "choices": list("1234"), "answer": 2}

    def load_dataset(name, config, split):
        return {expected_request: [record]}[name, config, split]

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    assert load_rows(source) == [("How many legs has a stool?", "3", "target", "train")]
