import torch
from accelerate import Accelerator
from common import examples, model, report

accelerator = Accelerator(cpu=True)
network = model()
optimizer = torch.optim.AdamW(network.parameters(), lr=1e-2)
loader = torch.utils.data.DataLoader(examples(), batch_size=4)
network, optimizer, loader = accelerator.prepare(network, optimizer, loader)
losses = []
for batch in loader:
    loss = network(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(accelerator.gather(loss.detach()).mean().item())
report(accelerator.process_index, losses)
accelerator.end_training()
