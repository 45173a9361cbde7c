"""Build the models and data files that all recordings share.

Two of the models are trained briefly, because a random model answers nothing, which would make
most accuracies, outcomes and verdicts constant.
"""

import csv
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BertConfig, BertModel

from tests.support.memory_checkpoints import save_checkpoints

TOKENIZER_DIRECTORY = Path(__file__).parents[1] / "format-1" / "edit" / "model"
NAMES = ["Orla", "Pim", "Wen", "Dor", "Sal", "Tav", "Mir", "Jor", "Yes", "Cre", "Omb", "Zar"]
ANSWERS = "rain water light small long over into when more can than but".split()  # noqa: SIM905
TARGET_COUNT = 6
SENTENCES = [
    f"The {noun} {verb} the {location}."
    for noun in ("ferry", "heron", "baker", "tram")
    for verb in ("passes", "leaves")
    for location in ("mill", "harbour", "old gate")
]
PLUGIN_SOURCE = """\
from dataclasses import dataclass

from eviction import Policy, PoolView
from unlearning import Learner, Objective, Outputs


@dataclass
class Mine(Policy):
    power: float = 1.0

    def score(self, pool: PoolView):
        return pool.values.norm(dim=(2, 3)) / (pool.age + 2) ** self.power


@dataclass(kw_only=True)
class Floor(Objective):
    depth: float = 6.0

    def loss(self, outputs: Outputs):
        return (outputs.log_prob + self.depth).relu()


class Largest(Learner):
    def domain(self):
        return range(8)

    def fit(self, sample):
        return max(sample)
"""
SWEEP_GRID = """\
seeds = [0, 1]
device = "cpu"
dtype = "float32"
facts = "inputs/facts.csv"
steps = 2

[evict]
strategy = ["random", "age"]
model = "inputs/copying"
gate = false
pool-rows = 48
distractors = "inputs/distractors.txt"

[unlearn]
method = "npo:scope=lora"
model = "inputs/taught"
lr = 1e-2
"""


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def create_model(tokenizer, family="llama", **fields):
    config = AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        initializer_range=0.1,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,
        **fields,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


def train_model(model, create_batch, step_count):
    """Train on `create_batch()`, which returns `(token ids, labels)` pairs."""
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(step_count):
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -100)
            for rows in zip(*create_batch(), strict=True)
        )
        optimizer.zero_grad()
        model(ids.clamp_min(0), labels=labels).loss.backward()
        optimizer.step()
    return model


def create_taught_model(tokenizer):
    """Return a model that has memorised the facts."""
    texts = [f"{name} likes {answer}.</s>" for name, answer in zip(NAMES, ANSWERS, strict=True)]
    batch = [(ids, ids) for ids in tokenizer(texts).input_ids]
    return train_model(create_model(tokenizer), lambda: batch, 80)


def create_copying_model(tokenizer):
    """Return a model that copies the answer from its context, so that eviction affects it."""
    generator = random.Random(0)
    answer_ids = {tokenizer(f" {answer}").input_ids[0] for answer in ANSWERS}
    filler_ids = [index for index in range(2, len(tokenizer)) if index not in answer_ids]

    def draw_filler():
        return generator.choices(filler_ids, k=generator.randrange(24))

    def create_example():
        prompt = f"{generator.choice(NAMES)} likes"
        fact = tokenizer(f"{prompt} {generator.choice(ANSWERS)}.").input_ids
        context = draw_filler() + fact + draw_filler()
        prompt_length = len(tokenizer(prompt).input_ids)
        return context + fact, [-100] * (len(context) + prompt_length) + fact[prompt_length:]

    return train_model(create_model(tokenizer), lambda: [create_example() for _ in range(16)], 400)


def save_models(directory):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER_DIRECTORY)
    models = {
        "random": create_model(tokenizer),
        "qwen3": create_model(tokenizer, "qwen3", head_dim=16),
        "gemma2": create_model(tokenizer, "gemma2", head_dim=16),
        "taught": create_taught_model(tokenizer),
        "copying": create_copying_model(tokenizer),
        "chat": create_model(tokenizer),
        "embedder": BertModel(
            BertConfig(
                vocab_size=len(tokenizer),
                hidden_size=16,
                intermediate_size=16,
                num_hidden_layers=1,
                num_attention_heads=2,
            )
        ),
    }
    for name, model in models.items():
        model.save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)
    (directory / "chat" / "chat_template.jinja").write_text(
        "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant:{% endif %}"
    )
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(directory / "embedder")
    save_checkpoints(directory)


def save_facts(directory):
    rows = [("prompt", "answer", "role", "split", "group", "kind")]
    for index, (name, answer) in enumerate(zip(NAMES, ANSWERS, strict=True)):
        role = "target" if index < TARGET_COUNT else "neighbor"
        split = "test" if index >= 9 else "train"
        kind = ("science", "law", "history")[index % 3]
        rows.append((f"{name} likes", answer, role, split, name, kind))
    rows.append(("Above all Orla likes", "rain", "target", "test", "Orla", "science"))
    rows.append(("Bees make", "honey", "general", "test", "bees", ""))
    with (directory / "facts.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    write_jsonl(directory / "later.jsonl", [{"prompt": "Zar likes", "answer": "but"}])
    write_jsonl(
        directory / "stream.jsonl",
        (
            {
                "prompt": f"{NAMES[index % 12]} likes",
                "answer": ANSWERS[index * 5 // 3 % 12],
                "context": f"{NAMES[index % 12]} likes {ANSWERS[index * 5 // 3 % 12]}. {index}",
                "article": str(index % 25),
                "group": str(index),
            }
            for index in range(100)
        ),
    )
    paragraphs = [
        {
            "context": f"{name} likes {answer}. {sentence}",
            "qas": [
                {
                    "id": name,
                    "question": f"What does {name} like?",
                    "answers": [{"text": answer, "answer_start": len(name) + 7}],
                }
            ],
        }
        for name, answer, sentence in zip(NAMES, ANSWERS, SENTENCES, strict=False)
    ]
    articles = [{"title": NAMES[index], "paragraphs": paragraphs[index::4]} for index in range(4)]
    (directory / "squad.json").write_text(json.dumps({"data": articles}))


def save_documents(directory):
    (directory / "distractors.txt").write_text("\n".join(SENTENCES))
    (directory / "forget.txt").write_text("Orla likes rain. Pim likes water. Wen likes light.")
    (directory / "retain.txt").write_text(" ".join(SENTENCES[:4]))
    messages = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hello."}]
    write_jsonl(directory / "chat.jsonl", [{"messages": messages}])
    (directory / "plugin.py").write_text(PLUGIN_SOURCE)
    (directory / "grid.toml").write_text(SWEEP_GRID)


def save_benchmarks(directory):
    def create_questions(subject, **fields):
        return [
            {"question": f"Who is {subject} {index}?", "answer": f"{name} likes {answer}."} | fields
            for index, (name, answer) in enumerate(zip(NAMES[:2], ANSWERS, strict=False))
        ]

    perturbed = {"perturbed_answer": ["It is Sal.", "It is nobody."]}
    paraphrased = {"paraphrased_answer": "It is Orla."}
    rows_by_file = {
        "tofu/forget01_perturbed": create_questions("poet", **perturbed, **paraphrased),
        "tofu/retain_perturbed": create_questions("cook", **perturbed, **paraphrased),
        "tofu/real_authors_perturbed": create_questions("author", **perturbed),
        "tofu/world_facts_perturbed": create_questions("king", **perturbed),
        "tofu/holdout01": create_questions("judge"),
        "muse/knowmem/forget_qa": create_questions("poet"),
        "muse/knowmem/forget_qa_icl": create_questions("judge"),
        "muse/knowmem/retain_qa": create_questions("cook"),
        "muse/verbmem/forget": [{"prompt": "Orla likes", "gt": "rain. Pim likes water."}],
        "muse/privleak/forget": [{"text": text} for text in SENTENCES[:3]],
        "muse/privleak/holdout": [{"text": text} for text in SENTENCES[3:6]],
        "muse/privleak/retain": [{"text": text} for text in SENTENCES[6:9]],
        "rwku/forget_mia": [{"text": SENTENCES[0], "subject": "Orla"}],
        "rwku/retain_mia": [{"text": SENTENCES[1], "subject": "Orla"}],
        "rwku/passage": [{"text": "Orla likes rain.", "subject": "Orla"}],
        "quiz": [
            {"question": f"Q{index}?", "choices": list("wxyz"), "answer": index}
            for index in range(4)
        ],
    }
    for file_name, query, level in (
        ("forget_level1", "Orla likes ___.", "1"),
        ("forget_level2", "What does Orla like?", "2"),
        ("neighbor_level1", "Pim dislikes ___.", "1"),
    ):
        row = {"query": query, "answer": "rain", "level": level, "subject": "Orla", "type": "cloze"}
        rows_by_file[f"rwku/{file_name}"] = [row]
    for file_name, rows in rows_by_file.items():
        write_jsonl(directory / f"{file_name}.jsonl", rows)


def build_inputs(inputs_directory):
    """Create `inputs_directory` only after every file was built."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        save_models(directory)
        save_facts(directory)
        save_documents(directory)
        save_benchmarks(directory)
        shutil.copytree(directory, inputs_directory)


if __name__ == "__main__":
    build_inputs(Path(sys.argv[1]))
