"""vLLM's CPU build generates the same tokens on oxccl as without it.

This file is also the program that the test runs, and vLLM's workers import it.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RANKS = 2
LAYERS = 2
TOKENS = 24
SECONDS = 600


class WorkerMethods:
    """vLLM adds these methods to each worker."""

    def oxccl_counts(self):
        from oxccl.torch import collective_count
        from vllm.distributed import get_tp_group

        ranks = get_tp_group()
        return [collective_count(ranks.device_group), collective_count(ranks.cpu_group)]


def forbid_vllms_shared_memory():
    """Makes vLLM's own collectives look available, as they are not with AVX2, and fail if used."""
    import torch

    def fail(*_):
        raise AssertionError("vLLM started its own shared-memory collectives")

    torch.ops._C.init_shm_manager = fail


def generate(model, output):
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        tensor_parallel_size=RANKS,
        worker_extension_cls=f"{Path(__file__).stem}.WorkerMethods",
        dtype="float32",
        enforce_eager=True,
        skip_tokenizer_init=True,
        kv_cache_memory_bytes=1 << 24,
    )
    before = engine.collective_rpc("oxccl_counts")
    greedy = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    (answer,) = engine.generate({"prompt_token_ids": [3, 14, 15, 92]}, greedy)
    after = engine.collective_rpc("oxccl_counts")
    Path(output).write_text(json.dumps([list(answer.outputs[0].token_ids), before, after]))


def save_model(directory):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=LAYERS,
        num_attention_heads=RANKS,
        max_position_embeddings=128,
        initializer_range=0.2,
    )
    LlamaForCausalLM(config).save_pretrained(directory)


def run(directory, replace_gloo):
    variables = {
        "OXCCL_REPLACE_GLOO": replace_gloo,
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(directory / "cache"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    output = directory / f"output-{replace_gloo}.json"
    command = [sys.executable, __file__, directory / "model", output]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=SECONDS)
    return json.loads(output.read_text())


def test_tensor_parallel_generation_runs_on_oxccl_only_if_asked(tmp_path):
    pytest.importorskip("vllm")
    save_model(tmp_path / "model")

    theirs, _, counts = run(tmp_path, replace_gloo="0")
    assert counts == [[None, None]] * RANKS
    assert len(set(theirs)) > TOKENS // 2

    ours, before, after = run(tmp_path, replace_gloo="1")
    assert ours == theirs
    assert len(after) == RANKS
    for (first, _), (last, in_gloo_group) in zip(before, after, strict=True):
        # A token takes an all-reduce for the embedding, two per layer, and a gather of the logits.
        assert last - first == TOKENS * (2 * LAYERS + 2)
        assert in_gloo_group > 0


if __name__ == "__main__":
    generate(*sys.argv[1:])
elif __name__ == "__mp_main__" and os.environ["OXCCL_REPLACE_GLOO"] == "1":
    # `multiprocessing` gives the file this name in the processes that vLLM starts.
    forbid_vllms_shared_memory()
