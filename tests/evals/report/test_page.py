"""The HTML report and the other files of a comparison's output directory."""

import csv
import re
import shlex
import shutil

import pytest
from click.testing import CliRunner
from playwright.sync_api import sync_playwright

import cli
from evals import Fact, FactSet, Study, compare, load_facts, load_run
from memory_pool import evict
from tests.conftest import FACT_ROWS
from tests.support.synthetic_runs import FAST_DECAY, SLOW_DECAY, create_synthetic_run
from unlearning import unlearn

CHROMIUM_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def test_page_loads_without_network_requests_and_expands_a_fact(
    ungated_run_options, small_run_options
):
    chromium_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium_path:
        pytest.skip("requires chromium or google-chrome on the PATH")
    markup_fact = Fact('<img src="http://localhost:9/x" onerror="console.error(1)"> is', "</td>so")
    fact_set = FactSet.from_facts([markup_fact, *load_facts(small_run_options["facts"]).facts])
    runs = evict(purge=True, **ungated_run_options | {"facts": fact_set})
    runs += unlearn("ga:scope=slug", **small_run_options | {"facts": fact_set})
    study = cli.compare(runs, retrain=True, retrains=2, out=small_run_options["out"])
    assert not any("mathdefault" in path.read_text() for path in study.folder.glob("*.svg"))

    report_url = (study.folder / "report.html").as_uri()
    errors = []
    requested_urls = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium_path, args=CHROMIUM_OFFLINE_FLAGS
        )
        page = browser.new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(report_url)
        fact_row = page.locator(".fact").first
        assert not fact_row.locator("table").is_visible()
        fact_row.locator("summary").click()
        assert fact_row.locator("table").is_visible()
        assert markup_fact.prompt in fact_row.inner_text()
        generated_texts = fact_row.locator("td:nth-child(3)").all_text_contents()
        assert generated_texts == [item.generation.replace("\0", "") for item in runs[0].items[:4]]
        image_states = page.evaluate(
            "[...document.images].map(image => [image.alt, image.naturalWidth > 0])"
        )
    expected_plot_names = ("curves", "retraining", "layer-jaccard")
    assert dict(image_states) == {f"Plot: {name}": True for name in expected_plot_names}
    assert not errors
    assert [url for url in requested_urls if not url.startswith("data:")] == [report_url]


def test_recorded_command_reproduces_the_run(ungated_run_options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The space in the file name tests the command's shell quoting.
    (tmp_path / "my plugin.py").write_text(
        "from eviction import Policy\nclass Custom(Policy):\n"
        "    def score(self, pool): return -pool.slot"
    )
    strategy = "my plugin.py:Custom:noise=0.2"
    per_layer_run, shared_run = evict(
        strategy, drop="per-layer,shared", at=[1], seed=3, **ungated_run_options
    )
    arguments = shlex.split(shared_run.record.command)[2:]
    CliRunner().invoke(cli.main, [*arguments, "--out", "reproduced"])
    [reproduced_run] = map(load_run, (tmp_path / "reproduced").iterdir())
    expected_probabilities = shared_run.array("probability")
    assert reproduced_run.array("probability") == pytest.approx(expected_probabilities, rel=1e-3)

    # The 4 x 4 matrix has a diagonal of ones and 12 other entries.
    matrix = per_layer_run.record.layer_jaccard_matrix
    off_diagonal_mean = (sum(map(sum, matrix)) - 4) / 12
    assert off_diagonal_mean == pytest.approx(per_layer_run.record.layer_jaccard, abs=1e-3)


def test_redacted_output_contains_no_text_from_the_facts(
    ungated_run_options, small_run_options, tmp_path
):
    facts_path = tmp_path / "Zebedee.csv"
    rows = [(*row, "Quagga" if index % 2 else "Okapi") for index, row in enumerate(FACT_ROWS[:6])]
    with facts_path.open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "answer", "role", "split", "group", "kind"), *rows])
    runs = evict(domains="Quagga,Okapi", **ungated_run_options | {"facts": facts_path})
    runs += evict(**ungated_run_options)
    runs += unlearn("ga:scope=slug", **small_run_options | {"facts": facts_path})
    runs[-1].record.notes.append("It still says ferret.")
    secrets = {"Zebedee", "Quagga", "Okapi", "Orla", "orla", "Dorrin", "ferret", "basalt", "indigo"}
    secrets |= {item.fact for item in runs[0].initial_items} | {runs[0].record.hashes["facts"]}
    secrets |= {item.generation for item in runs[0].items if len(item.generation) > 15}
    baseline = next(iter(Study.create_from_runs(runs).runs))

    def find_leaked_secrets(study):
        text = study.format_text(verbose=True)
        for path in study.folder.rglob("*.*"):
            if path.suffix not in (".png", ".pdf"):
                text += path.name + path.read_text()
        text = re.sub(r'base64,[^"]*', "", text)
        return {secret for secret in secrets if secret in text}

    original_study = compare(runs, out=tmp_path / "shared", baseline=baseline)
    assert find_leaked_secrets(original_study) >= {"Zebedee", "Quagga", "Orla", "ferret"}
    redacted_study = compare(runs, out=tmp_path / "shared", baseline=baseline, redact=True)
    assert not find_leaked_secrets(redacted_study)
    expected_p_values = [test.p for test in original_study.comparisons]
    assert [test.p for test in redacted_study.comparisons] == expected_p_values
    assert runs[0].items[0].prompt.startswith(("Orla", "The", "Dorrin"))


def test_comparison_exports_figures_and_tables_with_escaped_labels(tmp_path):
    runs = [create_synthetic_run("=1+1", SLOW_DECAY), create_synthetic_run("a_b|$", FAST_DECAY)]
    output_directory = compare(runs, out=tmp_path).folder
    assert (output_directory / "curves.pdf").read_bytes().startswith(b"%PDF")
    assert "eviction: a_b|$" in (output_directory / "curves.svg").read_text()
    with (output_directory / "tables" / "01-accuracy.csv").open(encoding="utf-8-sig") as file:
        first_row, _ = csv.DictReader(file)
    assert (first_row["run"], first_row["AUC"], first_row["AUC high"]) == ("'=1+1", "1.50", "1.50")
