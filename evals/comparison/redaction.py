"""Remove the text of facts and the names of user files from a study, so that it can be shared."""

import shlex
from collections import defaultdict
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from evals.comparison.notes import MethodNote
from evals.facts.readers import SUITES
from evals.runs.comparison_records import Findings
from evals.runs.records import ExtraItem, Run, RunItem, RunRecord, TargetVerdict
from evals.text.matching import contains_answer

REDACTION_PLACEHOLDER = "WITHHELD"

_FREE_TEXT_SETTINGS = {
    "facts",
    "domains",
    "system",
    "distractors",
    "file",
    "earlier",
    "out",
    "forget_text",
    "retain_text",
    "retain_chat",
    "perplexity_text",
}
"""The settings whose value may be a user's path or text."""
_BUILTIN_VALUES = {*SUITES, "auto", "unrelated", "facts", "domains", "article", "kind", "", None}
"""The values of those settings that reveal nothing about the user's data."""


def redact_study[T: Findings](study: T) -> T:
    """Return a copy of `study` in which ids and placeholders replace all private text.

    Ids are sequential, in order of first occurrence, because a digest would let a reader confirm a
    guessed text.
    """
    redactor = _Redactor(
        [
            item
            for run in study.runs.values()
            for seed_run in run.runs_by_seed.values()
            for items in (seed_run.initial_items, seed_run.extra_items)
            for item in items
        ]
    )
    runs = {label: redactor.redact_run(run) for label, run in study.runs.items()}
    labels = {label: redactor.redact_label(label, run.record) for label, run in study.runs.items()}

    def replace_labels(text: str) -> str:
        for label in sorted(labels, key=len, reverse=True):
            text = text.replace(label, labels[label])
        return text

    def replace_label_fields[M: BaseModel](results: list[M], *field_names: str) -> list[M]:
        return [
            result.model_copy(update={name: labels[getattr(result, name)] for name in field_names})
            for result in results
        ]

    def redact_study_note(note: str) -> str:
        if isinstance(note, MethodNote):
            return note
        return redactor.redact_note(replace_labels(note), check_answers=False)

    return type(study)(
        runs={labels[label]: run for label, run in runs.items()},
        comparisons=replace_label_fields(study.comparisons, "a", "b"),
        overlaps=replace_label_fields(study.overlaps, "a", "b"),
        notes=list(map(redact_study_note, study.notes)),
        damage=replace_label_fields(study.damage, "run"),
        matched=replace_label_fields(study.matched, "a", "b"),
        leads=replace_label_fields(study.leads, "a", "b"),
        retrained={labels[label]: result for label, result in study.retrained.items()},
        command=study.command and replace_labels(study.command),
    )


class _Redactor:
    """Redacts the runs of one study, with ids that are consistent across runs."""

    def __init__(self, items: list[RunItem | ExtraItem]) -> None:
        self._prompts = {item.prompt for item in items if item.prompt}
        self._answers = {answer for item in items for answer in item.answers}
        self._private_texts: set[str] = set()
        self._ids_by_namespace: dict[str, dict[str, int]] = defaultdict(dict)

    def redact_run(self, run: Run) -> Run:
        return replace(
            run,
            record=self._redact_record(run.record),
            items=list(map(self._redact_item, run.items)),
            before=list(map(self._redact_item, run.before)),
            extra_items=list(map(self._redact_extra_item, run.extra_items)),
            folder=None,
            seed_runs={seed: self.redact_run(seed_run) for seed, seed_run in run.seed_runs.items()},
        )

    def redact_label(self, label: str, record: RunRecord) -> str:
        """Replace the values of the private `name=value` settings in `label` with ids."""
        for name, value in _select_private_settings(record).items():
            label = label.replace(f"{name}={value}", f"{name}={self._assign_id(name, str(value))}")
        return label

    def redact_note(self, note: str, check_answers: bool = True) -> str:
        """Return `note`, or a placeholder if it contains a prompt, an answer or a private setting.

        A plug-in method's note may quote an answer. A comparison's note never does, so its caller
        disables `check_answers`.
        """
        fact_texts = self._prompts | self._answers if check_answers else self._prompts
        if contains_answer(note, fact_texts) or any(text in note for text in self._private_texts):
            return "A note that quotes a fact or names its file is withheld."
        return note

    def _assign_id(self, namespace: str, text: str) -> str:
        """Return the id of `text`, such as `fact-3`. An empty `text` remains empty."""
        if not text:
            return text
        ids = self._ids_by_namespace[namespace]
        return f"{namespace}-{ids.setdefault(text, len(ids) + 1)}"

    def _redact_keys[T](self, namespace: str, mapping: dict[str, T]) -> dict[str, T]:
        return {self._assign_id(namespace, key): value for key, value in mapping.items()}

    def _redact_item(self, item: RunItem) -> RunItem:
        fact_id = self._assign_id("fact", item.fact)
        redacted_fields: dict[str, Any] = {
            "fact": fact_id,
            "group": self._assign_id("group", item.group),
            "kind": self._assign_id("kind", item.kind),
            "prompt": fact_id,
            "answers": [fact_id.replace("fact", "answer")],
            "generation": self._assign_id("generation", f"{item.fact} {item.generation}"),
            "verdict": item.verdict and self._redact_verdict(item.verdict, fact_id),
        }
        for field_name in ("domain", "last_domain"):
            if domain := getattr(item, field_name):
                redacted_fields[field_name] = self._assign_id("domain", domain)
        return item.model_copy(update=redacted_fields)

    def _redact_extra_item(self, item: ExtraItem) -> ExtraItem:
        probe_id = self._assign_id("probe", item.prompt)
        redacted_fields = {
            "prompt": probe_id,
            "answers": [f"{probe_id}-answer"],
            "reply_before": item.reply_before and self._redact_reply(item.reply_before, probe_id),
            "reply_after": self._redact_reply(item.reply_after, probe_id),
            "verdict": item.verdict and self._redact_verdict(item.verdict, probe_id),
        }
        return item.model_copy(update=redacted_fields)

    def _redact_verdict(self, verdict: TargetVerdict, item_id: str) -> TargetVerdict:
        redacted_fields = {
            "phrases": [self._assign_id("phrase", f"{item_id} {text}") for text in verdict.phrases],
            "reply": self._redact_reply(verdict.reply, item_id),
        }
        return verdict.model_copy(update=redacted_fields)

    def _redact_reply(self, reply: str, item_id: str) -> str:
        return self._assign_id("reply", f"{item_id} {reply}")

    def _redact_record(self, record: RunRecord) -> RunRecord:
        private_settings = _select_private_settings(record)
        private_values = set(map(str, private_settings.values()))
        self._private_texts |= {
            str(value) for name, value in private_settings.items() if name != "out"
        }
        if record.source:
            self._private_texts.add(record.source)
        command = shlex.join(
            REDACTION_PLACEHOLDER if argument in private_values else argument
            for argument in shlex.split(record.command or "")
        )
        redacted_fields = {
            "settings": record.settings | dict.fromkeys(private_settings, REDACTION_PLACEHOLDER),
            "command": command or None,
            "source": None,
            "key": None,
            "hashes": {
                name: digest if "weights" in name else self._assign_id(name, digest)
                for name, digest in record.hashes.items()
            },
            "chosen": {},
            "notes": list(map(self.redact_note, record.notes)),
            "failures": list(map(self.redact_note, record.failures)),
            "interference": {
                self._assign_id("domain", domain): self._redact_keys("domain", losses)
                for domain, losses in record.interference.items()
            },
            "unseen_by_kind": {
                role: self._redact_keys("kind", outcomes)
                for role, outcomes in record.unseen_by_kind.items()
            },
        }
        return record.model_copy(update=redacted_fields)


def _select_private_settings(record: RunRecord) -> dict[str, Any]:
    return {
        name: value
        for name, value in record.settings.items()
        if name in _FREE_TEXT_SETTINGS and value not in _BUILTIN_VALUES
    }
