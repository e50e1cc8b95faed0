"""Models train to the losses that they reach on Gloo, which always runs on the CPU."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import on_ranks, same


def network(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 24), nn.Tanh(), nn.Linear(24, 7)).to(device)


def train(model, data, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    losses = []
    for _ in range(6):
        loss = (model(data) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach().cpu())
    return torch.stack(losses)


def mesh_of(backend, device, *shape):
    # DTensor's caches take meshes with the same names for the same mesh.
    names = tuple(f"{backend} {dim}" for dim in range(len(shape)))
    overrides = dict.fromkeys(names, backend)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names, backend_override=overrides)
    assert {dist.get_backend(group) for group in mesh.get_all_groups()} == {backend}
    return mesh


def compare(me, losses):
    """`losses` trains with a backend on a device."""
    ours, theirs = losses("oxccl", me.device), losses("gloo", torch.device("cpu"))
    assert ours[-1] < 0.9 * ours[0], ours
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@on_ranks
def test_ddp(me):
    def losses(backend, device):
        model = DistributedDataParallel(
            network(device, seed=me.rank),
            process_group=dist.new_group(backend=backend),
            bucket_cap_mb=1e-4,
            find_unused_parameters=True,
        )
        with model.join():
            first = train(model, me.own(5, 7).to(device))
            if me.rank == 0:
                train(model, me.own(5, 7).to(device))
        return torch.cat([first, train(model, me.own(5, 7).to(device))])

    compare(me, losses)


@on_ranks
def test_ddp_that_averages_over_the_ranks_that_still_have_data(me):
    def losses(backend, device):
        group, data = dist.new_group(backend=backend), me.own(5, 7).to(device)
        model = DistributedDataParallel(network(device), process_group=group)
        with model.join(divide_by_initial_world_size=False):
            runs = [train(model, data) for _ in range(1 + me.rank % 2)]
        return torch.cat([*runs, train(model, data)])

    compare(me, losses)


@on_ranks
def test_ddp_with_sparse_gradients(me):
    def losses(backend, device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 7, sparse=True), network(device)).to(device)
        model = DistributedDataParallel(model, process_group=dist.new_group(backend=backend))
        return train(model, (me.own(5).long() + me.rank).to(device))

    compare(me, losses)


@on_ranks
def test_ddp_with_a_hook_and_a_sharded_optimizer(me):
    def losses(backend, device):
        group = dist.new_group(backend=backend)
        model = DistributedDataParallel(network(device), process_group=group)
        model.register_comm_hook(group, allreduce_hook)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, lr=0.05)
        return train(model, me.own(5, 7).to(device), optimizer)

    compare(me, losses)


@on_ranks
def test_ddps_hooks_in_cpp(me):
    for hook in [dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS]:
        model = DistributedDataParallel(nn.Linear(4, 1, bias=False).to(me.device))
        model._register_builtin_comm_hook(hook)
        model(me.own(1, 4)).sum().backward()
        same(model.module.weight.grad, me.all(1, 4).mean(0))
        model.zero_grad()
        with model.join():
            if me.rank == 0:
                model(me.own(1, 4)).sum().backward()
                same(model.module.weight.grad, me.own(1, 4) / me.size)


@on_ranks
def test_compiled_ddp(me):
    def losses(backend, device):
        model = DistributedDataParallel(
            network(device), process_group=dist.new_group(backend=backend)
        )
        return train(torch.compile(model, backend="eager"), me.own(5, 7).to(device))

    compare(me, losses)


def sharded(mesh, device, seed=0):
    model = network(device, seed)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


@on_ranks
def test_fsdp2(me):
    for shape in [(me.size,), (me.size // 2, 2)]:

        def losses(backend, device, shape=shape):
            return train(sharded(mesh_of(backend, device, *shape), device), me.own(5, 7).to(device))

        compare(me, losses)


@on_ranks
def test_tensor_parallelism(me):
    def losses(backend, device):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = parallelize_module(network(device), mesh_of(backend, device, me.size), plan)
        return train(model, me.values(0, 5, 7).to(device))

    compare(me, losses)


@on_ranks
def test_a_dtensor_keeps_its_value_in_every_placement(me):
    mesh, whole = init_device_mesh(me.device.type, (me.size,)), me.values(0, 9, 8)
    tensor = distribute_tensor(me.own(9, 8), mesh, [Shard(0)])
    for placement in [Shard(1), Shard(0), Replicate(), Shard(1)]:
        tensor = tensor.redistribute(placements=[placement])
        same(tensor.full_tensor(), whole)
    product = tensor @ tensor.t()
    assert product.placements == (Partial(),)
    same(product.redistribute(placements=[Shard(0)]).full_tensor(), whole @ whole.t())


@on_ranks
def test_training_resumes_from_a_distributed_checkpoint(me):
    def start(seed):
        model = sharded(init_device_mesh(me.device.type, (me.size,)), me.device, seed)
        return model, torch.optim.Adam(model.parameters(), lr=0.01)

    def state(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    (model, optimizer), data = start(0), me.own(5, 7)
    train(model, data, optimizer)
    checkpoint.save(state(model, optimizer), checkpoint_id=me.directory / "saved")
    checkpoint.async_save(state(model, optimizer), checkpoint_id=me.directory / "async").result()
    expected = train(model, data, optimizer)
    for name in ["saved", "async"]:
        model, optimizer = start(1)
        checkpoint.load(loaded := state(model, optimizer), checkpoint_id=me.directory / name)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        same(train(model, data, optimizer), expected)
