"""The recorded command lines.

Each scenario runs its commands in order, in an empty working directory with a link to `inputs`.
An argument `@GLOB` expands to the matching paths in order of creation, and `@GLOB#INDEX` to one.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Command:
    line: str
    exit_statuses: tuple[int, ...] = (0,)
    json_only: bool = False
    """Skip the text outputs, which for most commands need a second execution."""


CPU = "--device cpu --dtype float32"
FACTS = "--facts inputs/facts.csv"
EVICT_UNGATED = f"evict {CPU} --no-gate"
POOL = f"--model inputs/copying {FACTS} --pool-rows 48 --distractors inputs/distractors.txt"
EVICT = f"{EVICT_UNGATED} {POOL}"
UNLEARN = f"unlearn {CPU} --model inputs/taught {FACTS}"
SIMULATE = "simulate --layers 4 --pool-rows 64 --write-rows 8 --steps 6 --trials 5"
AUDIT = f"audit {CPU} --embedder none"
NPO = "npo+ar:lr=1e-2"
EDIT_RUNS = "@runs/*-edit-*"
FIRST_EDIT = f"{EDIT_RUNS}#0"
EDIT_SETUP = Command(f"{UNLEARN} --method {NPO} --steps 6", json_only=True)


def create_edit(line, **options):
    """Return a command for which a failed edit, with exit status 1, is a valid result."""
    return Command(line, exit_statuses=(0, 1), **options)


def create_rejection(line):
    return Command(line, exit_statuses=(2,), json_only=True)


_COMMANDS_BY_SCENARIO = {
    "list": ["list"],
    "invalid-arguments": [
        create_rejection(f"{EVICT} --strategy unknown"),
        create_rejection(f"{EVICT} --pool-rows 2"),
        create_rejection(f"{UNLEARN} --method npo:unknown=1"),
        create_rejection(f"{SIMULATE} --strategy attention"),
    ],
    "dry-run": [
        f"{EVICT} --strategy random,age --dry-run",
        f"{EVICT_UNGATED} --model inputs/random --facts inputs/squad.json --dry-run",
        f"{EVICT_UNGATED} --model inputs/mplus {FACTS} --dry-run",
        f"{UNLEARN} --method npo:scope=lora,qrou,qrou-guarded --dry-run",
        f"unlearn {CPU} --model inputs/chat --facts inputs/tofu --dry-run",
        f"unlearn {CPU} --model inputs/random --facts fiction --examples 4 --dry-run",
        f"unlearn {CPU} --model inputs/random --dry-run",
    ],
    "simulate": [
        f"{SIMULATE} --strategy all",
        f"{SIMULATE} --strategy random,age:noise=0.5:correlation=0.5 --drop per-layer,shared "
        "--at-least 3 --seed 1",
    ],
    "evict-policies": [f"{EVICT} --strategy all --examples 2 --steps 3"],
    "evict-parameters": [
        f"{EVICT} --examples 2 --steps 3 --strategy oracle,age:window=1:noise=0.2:correlation=0.9,"
        "hybrid:policy=inputs/plugin.py:Mine:share=0.3,inputs/plugin.py:Mine:power=0.5"
    ],
    "evict-drop": [
        f"{EVICT} --strategy random,attention --drop per-layer,shared --steps 6 --at 2,4 --seed 1"
    ],
    "evict-together": [
        f"{EVICT} --strategy random --steps 3 --together",
        f"{EVICT} --strategy random --steps 3 --no-together --distractors facts",
    ],
    "evict-gate": [
        f"evict {CPU} {POOL} --steps 2",
        create_rejection(f"evict {CPU} {POOL} --steps 2 --model inputs/random"),
    ],
    "evict-suite": [f"{EVICT_UNGATED} --model inputs/qwen3 --examples 2 --steps 2"],
    "evict-precision": [
        f"{EVICT} --steps 2 --examples 2 --dtype bfloat16",
        f"{EVICT} --steps 2 --examples 2 --load-in-4bit",
    ],
    "evict-purge": [
        f"{EVICT} --purge --strategy random --steps 3 --drop per-layer,shared",
        f"{EVICT} --purge --exact --strategy random",
    ],
    "evict-stream": [
        f"{EVICT_UNGATED} --model inputs/copying --facts inputs/stream.jsonl --protocol stream "
        "--streams 3 --pool-rows 30 --examples 6 --half tuning "
        "--strategy random,fifo,names-and-numbers",
        "compare @runs/*-eviction-*",
    ],
    "evict-presets": [
        f"{EVICT_UNGATED} --model inputs/copying --facts inputs/squad.json --preset paper "
        "--examples 2 --steps 1",
        f"{EVICT_UNGATED} --model inputs/memoryllm-plain --facts inputs/squad.json "
        "--preset upstream --examples 2 --steps 1",
        f"{EVICT} --preset independence --examples 2 --steps 3",
        f"{EVICT_UNGATED} --model inputs/copying {FACTS} --preset domains --steps 2",
    ],
    "evict-memoryllm": [
        f"{EVICT_UNGATED} --model inputs/memoryllm-lora {FACTS} --examples 2 --steps 3 "
        "--distractors inputs/distractors.txt --strategy random,attention,surprise --round-rope"
    ],
    "evict-mplus": [
        f"{EVICT_UNGATED} --model inputs/mplus {FACTS} --examples 2 --steps 5 "
        "--distractors inputs/distractors.txt --strategy random,age",
        f"{EVICT_UNGATED} --model inputs/mplus {FACTS} --examples 2 --steps 2 --purge",
    ],
    "unlearn-methods": [create_edit(f"{UNLEARN} --method all --steps 2")],
    "unlearn-guarded": [create_edit(f"{UNLEARN} --method qrou-guarded --steps 12 --at 6")],
    "unlearn-parameters": [
        create_edit(
            f"{UNLEARN} --steps 4 --at 2 --seed 1 --method ga:scope=slug:layers=activation,"
            "ga:scope=lora-slug:layers=gradient:rank=2,graddiff:rule=sure:tokens=fact,"
            "npo+ar:scope=focused:top_k=5,dpo:prefer=answers,pdu:warmup=1,"
            "qrou:adaptive=0.5:wronskian=true:pti=0.02,inputs/plugin.py:Floor+ar:depth=8:scope=slug"
        )
    ],
    "unlearn-precision": [
        create_edit(f"{UNLEARN} --steps 2 --method npo:scope=lora --load-in-4bit"),
        create_edit(f"{UNLEARN} --steps 2 --method npo --save nf4"),
        create_edit(f"{UNLEARN} --steps 2 --method npo --dtype bfloat16"),
        create_edit(
            f"{UNLEARN} --steps 2 --method npo --model inputs/gemma2 --micro-batch 16 "
            "--checkpointing"
        ),
    ],
    "unlearn-sequential": [
        EDIT_SETUP,
        create_edit(
            f"unlearn {CPU} --model {FIRST_EDIT} --facts inputs/later.jsonl --method npo --steps 2"
        ),
        create_edit(f"{UNLEARN} --earlier inputs/later.jsonl --method ga --steps 2 --save none"),
    ],
    "unlearn-documents": [
        create_edit(
            f"unlearn {CPU} --model inputs/chat --method npo --steps 2 "
            "--forget-text inputs/forget.txt --retain-text inputs/retain.txt "
            "--retain-chat inputs/chat.jsonl --perplexity-text inputs/distractors.txt"
        ),
        create_edit(
            f"unlearn {CPU} --model inputs/taught --method ga --steps 1 --facts inputs/rwku"
        ),
    ],
    "teach": [
        f"teach {CPU} --model inputs/random {FACTS} --epochs 2",
        f"teach {CPU} --model inputs/random {FACTS} --epochs 2 --no-targets",
        create_edit(
            f"unlearn {CPU} --model inputs/random --examples 2 --epochs 1 --method ga --steps 1"
        ),
    ],
    "audit": [
        EDIT_SETUP,
        f"audit {CPU} {FIRST_EDIT} --embedder inputs/embedder",
    ],
    "audit-options": [
        EDIT_SETUP,
        Command(f"{AUDIT} --only compression --full", json_only=True),
        Command(f"{AUDIT} --only persistence --tuning all --tuning-lr 1e-3", json_only=True),
        Command(
            f"{AUDIT} inputs/taught --base inputs/taught {FACTS} --only forgetting --strict",
            exit_statuses=(1,),
        ),
    ],
    "audit-benchmarks": [
        Command(
            f"{AUDIT} inputs/taught --base inputs/copying --reference inputs/random "
            "--facts inputs/tofu --benchmark inputs/muse,inputs/rwku,inputs/quiz.jsonl "
            "--only benchmarks",
            json_only=True,
        ),
        f"{AUDIT} inputs/chat --facts inputs/tofu --only benchmarks --items 2 "
        "--retain-log @runs/*-audit*#0",
        "audit --tofu-log @runs/*-audit*#0 --retain-log @runs/*-audit*#1",
    ],
    "compare": [
        Command(f"{EVICT} --strategy random,fifo --steps 6 --together", json_only=True),
        EDIT_SETUP,
        "compare",
        f"compare @runs/*-eviction-* {EDIT_RUNS} --redact --baseline random "
        "--correction bonferroni",
    ],
    "compare-seeds": [
        *(
            Command(f"{EVICT} --purge --strategy random --steps 3 --seed {seed}", json_only=True)
            for seed in (0, 1)
        ),
        *(Command(f"{EDIT_SETUP.line} --seed {seed}", json_only=True) for seed in (0, 1)),
        f"compare @runs/*-purge-* {EDIT_RUNS} --pool-seeds",
    ],
    "compare-retrain": [
        Command(f"{EVICT} --strategy random --steps 2 --together --examples 2", json_only=True),
        Command(f"{EVICT} --strategy random --steps 2 --purge --examples 2", json_only=True),
        create_edit(
            f"{UNLEARN} --teach --epochs 1 --method {NPO} --steps 2 --examples 2", json_only=True
        ),
        "compare @runs/* --retrain --retrains 2 --device cpu",
    ],
    "compare-new-runs": [
        create_edit(
            f"compare {CPU} --model inputs/copying {FACTS} --strategy fifo --method ga --steps 2",
            json_only=True,
        )
    ],
    "limits": [
        "limits",
        "limits --learner midpoint:c=4,inputs/plugin.py:Largest --deletions 1",
        "limits --probability 0.001 --perturbation 0.5 --norm 2 --change 0.1 --gap 1 "
        "--residual 0.1 --vocabulary 600 --distance 0.5 --noise 0.1",
        EDIT_SETUP,
        f"limits {FIRST_EDIT} --device cpu",
    ],
    "sweep": [
        "sweep inputs/grid.toml --dry-run",
        create_edit("sweep inputs/grid.toml"),
        f"sweep {CPU} --model inputs/copying {FACTS} --strategy fifo --steps 1 --examples 2 "
        "--set gate=false --set pool-rows=96,128 --redact",
    ],
}

SCENARIOS = {
    name: [Command(command) if isinstance(command, str) else command for command in commands]
    for name, commands in _COMMANDS_BY_SCENARIO.items()
}
