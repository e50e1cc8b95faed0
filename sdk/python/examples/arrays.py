"""Fits a line to points that are spread over the ranks, with NumPy.

oxccl run --np 4 -- python arrays.py
"""

import numpy as np
import oxccl

with oxccl.init() as world:
    random = np.random.default_rng(world.rank)
    x = random.uniform(-1, 1, 1000)
    y = 3 * x + 2 + random.normal(0, 0.01, x.size)

    line = random.normal(size=2)
    world.broadcast(line, root=0)
    for _ in range(100):
        residual = line[0] * x + line[1] - y
        gradient = np.array([(residual * x).mean(), residual.mean()])
        # The gradients travel while this rank works out its loss.
        request = world.start.all_reduce(gradient, op="average")
        loss = np.array([np.square(residual).mean()])
        request.wait()
        line -= gradient

    losses = np.empty(world.size)
    world.gather(loss, losses, root=0)
    if world.rank == 0:
        print(f"y = {line[0]:.2f} x + {line[1]:.2f} on {world.size} ranks")
        print(f"the worst rank's loss is {losses.max():.4f}")
