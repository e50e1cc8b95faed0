"""The model and data of the programs here, none of which knows of oxccl."""

import json
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 8


def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))


def examples():
    """Sequences that count upwards, which the model can learn."""
    tokens = (torch.arange(64)[:, None] + torch.arange(16)) % 64
    return [{"input_ids": row, "labels": row} for row in tokens]


def report(rank, values):
    Path(sys.argv[1], f"rank-{rank}.json").write_text(json.dumps(values))
