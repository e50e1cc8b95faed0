"""Tensor-parallel generation. It reports the likelihood of each token that it chose."""

import os
import sys

import torch
from common import STEPS, model, report
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

rank = int(os.environ["RANK"])
model().save_pretrained(directory := f"{sys.argv[1]}/model-{rank}")
network = AutoModelForCausalLM.from_pretrained(
    directory, distributed_config=DistributedConfig(tp_size=2)
)
output = network.generate(
    torch.arange(4)[None],
    min_new_tokens=STEPS,
    max_new_tokens=STEPS,
    output_logits=True,
    return_dict_in_generate=True,
)
report(rank, [logits.softmax(-1).max().item() for logits in output.logits])
torch.distributed.destroy_process_group()
