import deepspeed
import torch
from common import examples, model, report

deepspeed.init_distributed(dist_backend="gloo")
network = model()
engine, _, loader, _ = deepspeed.initialize(
    model=network,
    optimizer=torch.optim.AdamW(network.parameters(), lr=1e-2),
    training_data=examples(),
    config={"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}},
)
losses = []
for batch in loader:
    loss = engine(**batch).loss
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
report(torch.distributed.get_rank(), losses)
torch.distributed.destroy_process_group()
