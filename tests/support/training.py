"""Fine-tuning of a tiny model in plain transformers."""

import torch
from transformers import AutoModelForCausalLM

from tests.conftest import get_tiny_tokenizer


def train_on_statements(model_path, statements, step_count, output_directory):
    """Train the model at `model_path` on `statements`, and return the directory it is saved in."""
    model = AutoModelForCausalLM.from_pretrained(model_path)
    tokenizer = get_tiny_tokenizer()
    sequences = [tokenizer(f"{statement}.</s>").input_ids for statement in statements]
    max_length = max(map(len, sequences))
    labels = torch.tensor([ids + [-100] * (max_length - len(ids)) for ids in sequences])
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(step_count):
        optimiser.zero_grad()
        model(labels.clamp_min(0), labels=labels).loss.backward()
        optimiser.step()
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    return output_directory
