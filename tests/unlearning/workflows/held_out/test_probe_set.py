"""Held-out probes in a run. The taught model cannot follow few-shot prompts, so they are mocked."""

import re
from dataclasses import dataclass, replace

import pytest

from evals import Fact, FactSet, Study, UserError, compare, load_run
from tests.unlearning.workflows.conftest import PARAPHRASE, TARGET, ReplaceWords
from unlearning import unlearn
from unlearning.methods.guarded.dataset import generate_dataset
from unlearning.workflows.held_out import candidates, probe_set


@pytest.fixture(autouse=True)
def mocked_proposals(monkeypatch):
    def generate_branches(scorer, probes, branch_count):
        if "Same question" in scorer.decode_tokens(probes[0].prompt_ids):
            return [[], [f" {PARAPHRASE} wind\n"]]
        return [[" Pim;", " Sal;", " Wen;"], [" Dor likes part\n"]]

    def narrow_subject(fact, located_fact):
        return fact, replace(located_fact, subject="Orla")

    monkeypatch.setattr(candidates, "_generate_branches", generate_branches)
    monkeypatch.setattr(probe_set, "narrow_subject", narrow_subject)


def list_prompts(run):
    return [item.prompt for item in run.extra_items]


def test_run_with_targets_alone_reports_paraphrases_and_lost_neighbors(taught_run_options):
    [run] = unlearn(ReplaceWords(words="wind+people"), **taught_run_options)
    loaded_run = load_run(run.folder)
    assert loaded_run.extra_items == run.extra_items
    # Sal has the target's answer, so that prompt is no neighbour.
    assert [(item.prompt, item.answers, item.failed_tests) for item in run.extra_items] == [
        (PARAPHRASE, ["wind"], []),
        ("Dor likes", ["part"], []),
        ("Pim likes", ["people"], ["greedy", "probability"]),
        ("Wen likes", ["rest"], []),
    ]
    assert run.extra_items[0].verdict.sample_leaks == 0
    assert run.extra_items[2].reply_before == " people"
    output = " ".join(str(Study.create_from_runs([loaded_run])).split())
    assert "forgot 1 of 1 trained and 1 of 1 generated targets" in output
    assert "kept 2 of 3 generated neighbours" in output
    assert '"Pim likes" gave "people", and now' in output
    html = (run.folder / "report.html").read_text(encoding="utf-8")
    assert "<td>Pim likes</td><td>people</td><td>greedy, probability</td><td>people</td>" in html
    assert "Pim" not in (run.folder / "run.json").read_text(encoding="utf-8")

    study = compare([run], redact=True, out=taught_run_options["out"])
    files = [path for path in study.folder.rglob("*") if path.is_file()]
    texts = [str(study), *(path.read_text(encoding="utf-8") for path in files)]
    shared_text = " ".join(texts).replace("wind+people", "")  # The method's parameter.
    assert not re.findall(r"\b(?:Pim|Orla|people|wind)\b", shared_text)
    assert "2 of 3 generated" in " ".join(str(study).split())

    (run.folder / "extra_items.jsonl").write_text("{")
    with pytest.raises(UserError, match=r"extra_items\.jsonl is corrupt"):
        load_run(run.folder)


def test_probes_are_equal_for_all_methods_and_seeds_and_change_no_curve(taught_run_options):
    runs = unlearn([ReplaceWords(), ReplaceWords(words="rest")], **taught_run_options)
    [reseeded_run] = unlearn(ReplaceWords(), **taught_run_options, seed=1)
    [plain_run] = unlearn(ReplaceWords(), **taught_run_options, generate_probes=False)
    assert list_prompts(runs[0]) == list_prompts(runs[1]) == list_prompts(reseeded_run) != []
    assert runs[1].extra_items[0].failed_tests == ["greedy", "probability"]
    assert not plain_run.extra_items
    assert plain_run.record.hashes == runs[0].record.hashes
    assert plain_run.items == runs[0].items


@pytest.mark.parametrize(
    ("row", "options", "expected_prompts"),
    [
        (
            Fact(PARAPHRASE, ("wind",), split="test"),
            {},
            ["Dor likes", "Pim likes", "Wen likes"],
        ),
        (Fact("Pim likes", ("people",), role="neighbor", split="test"), {}, [PARAPHRASE]),
        (
            Fact("Pim likes", ("people",), context="Wen has a rest.", role="neighbor"),
            {"max_unseen": 0},
            ["Dor likes"],
        ),
    ],
)
def test_only_missing_roles_are_generated_and_no_probe_is_in_the_table(
    taught_run_options, row, options, expected_prompts
):
    facts = FactSet.from_facts([TARGET, row])
    [run] = unlearn(ReplaceWords(), **taught_run_options | options | {"facts": facts})
    assert list_prompts(run) == expected_prompts


def test_run_without_an_answered_candidate_says_so(taught_run_options, monkeypatch):
    monkeypatch.setattr(candidates, "_generate_branches", lambda *_: [[], []])
    [run] = unlearn(ReplaceWords(), **taught_run_options)
    assert not (run.folder / "extra_items.jsonl").exists()
    assert "no generated paraphrase or neighbour" in str(Study.create_from_runs([run]))


def test_request_marks_the_texts_that_state_a_probe(taught_run_options):
    requests = []

    @dataclass
    class RecordRequest(ReplaceWords):
        def run(self, edit):
            requests.append(edit.request)
            yield from super().run(edit)

    unlearn(RecordRequest(), **taught_run_options)
    [request] = requests
    texts = ["Well, Pim likes tea", "Wen took a rest", f"{PARAPHRASE} it", "Wen ran", "Orla likes"]
    assert list(map(request.is_text_held_out, texts)) == [True, True, True, False, False]
    assert request.facts == [TARGET]


def test_default_method_discards_held_out_texts_but_keeps_the_targets(create_tiny_edit):
    edit = create_tiny_edit()
    edit.request = replace(edit.request, is_text_held_out=lambda text: True)
    dataset = generate_dataset(edit)
    remaining_spans = {
        span
        for name, spans in vars(dataset).items()
        if name.endswith(("_span", "_spans"))
        for span in spans
    }
    user_spans = {*dataset.user_retain_spans, *dataset.retain_answer_spans}
    assert remaining_spans - user_spans == set(dataset.required_forget_spans) != set()
