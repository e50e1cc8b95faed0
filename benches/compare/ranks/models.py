"""The work on a public language model, which COMPARE_MODEL names, for `pytorch.py` to time."""

import os
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

PROMPT_TOKENS, NEW_TOKENS, BATCH_TOKENS = 8, 16, 128

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load(**options: Any) -> Any:
    name = os.environ["COMPARE_MODEL"]
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def count_wrong(own: torch.Tensor, right: torch.Tensor) -> int:
    own = own.full_tensor() if isinstance(own, DTensor) else own
    margin = 1e-3 * float(right.abs().max())
    return int((~torch.isclose(own, right, rtol=0, atol=margin)).sum())


class Generation:
    """Greedy generation, with each layer's weights split among the ranks."""

    def __init__(self) -> None:
        self.model = load(distributed_config=DistributedConfig(tp_size=dist.get_world_size()))
        self.prompt = torch.arange(100, 100 + PROMPT_TOKENS)[None]

    def step(self) -> None:
        self.model.generate(
            self.prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False
        )

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def check(self) -> int:
        """Counts the logits that are not those of the whole model in one process."""
        return count_wrong(self.model(self.prompt).logits, load()(self.prompt).logits)


class Training:
    """Forward, backward and SGD on one sequence for each rank, under DDP or FSDP2."""

    def __init__(self, is_sharded: bool) -> None:
        self.parallel = self.model = load().train()
        if is_sharded:
            for module in [*self.model.base_model.layers, self.model]:
                fully_shard(module)
        else:
            self.parallel = torch.nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)
        torch.manual_seed(0)
        self.batches = torch.randint(1000, (dist.get_world_size(), BATCH_TOKENS))

    def step(self) -> None:
        self.optimizer.zero_grad()
        batch = self.batches[dist.get_rank(), None]
        self.parallel(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        self.optimizer.step()

    def check(self) -> int:
        """Counts the gradients that are not those of one process with every rank's sequence."""
        alone = load().train()
        alone(input_ids=self.batches, labels=self.batches).loss.backward()
        self.step()
        pairs = zip(self.model.parameters(), alone.parameters(), strict=True)
        return sum(count_wrong(own.grad, right.grad) for own, right in pairs)
