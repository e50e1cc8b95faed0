"""Translates PyTorch's types and operators to oxccl's."""

from typing import Any

import torch
from torch.distributed import ReduceOp

from .._errors import InvalidArgumentError
from .._native import OPS, TYPES

_TYPES = {getattr(torch, name): code for name, code in TYPES.items()}

# The hash of a `ReduceOp`, or of its `op`, is the operator's number. It is the fastest lookup.
_OPS = {
    hash(ReduceOp.SUM): "sum",
    hash(ReduceOp.AVG): "average",
    hash(ReduceOp.PRODUCT): "product",
    hash(ReduceOp.MIN): "min",
    hash(ReduceOp.MAX): "max",
    hash(ReduceOp.BAND): "and",
    hash(ReduceOp.BOR): "or",
    hash(ReduceOp.BXOR): "xor",
    hash(ReduceOp.PREMUL_SUM): "scaled_sum",
}

_BITWISE = ("and", "or", "xor")
_LINEAR = ("sum", "average", "scaled_sum")
# A sum of booleans must be true, and not 2.
_LOGICAL = {"sum": "max", "product": "min"}


def wire_type(dtype: torch.dtype) -> tuple[int, int]:
    """The type in which a tensor is sent, and how many such elements make one of the tensor's."""
    if dtype.is_complex:
        return _TYPES[dtype.to_real()], 2
    if dtype in _TYPES:
        return _TYPES[dtype], 1
    return TYPES["uint8"], dtype.itemsize


def _operator(dtype: torch.dtype, name: str) -> int | None:
    if dtype is torch.bool:
        name = _LOGICAL.get(name, name)
        applies = name not in _LINEAR
    elif dtype.is_complex:
        applies = name in _LINEAR
    elif dtype.is_floating_point:
        applies = dtype in _TYPES and name not in _BITWISE
    else:
        applies = dtype in _TYPES and name != "scaled_sum"
    return OPS[name] if applies else None


def reduction(dtype: torch.dtype, op: Any) -> tuple[int, bytes | None]:
    """The operator for a `ReduceOp` on `dtype`, and its factor if it has one."""
    name = _OPS.get(hash(op))
    code = _operator(dtype, name) if name else None
    if code is None:
        raise InvalidArgumentError(f"{getattr(op, 'op', op)} cannot reduce tensors of {dtype}")
    if name != "scaled_sum":
        return code, None
    # Before PyTorch 2.13, the factor is only available through pickling.
    factor = torch.tensor([float(op.__getstate__()[1])], dtype=dtype.to_real(), device="cpu")
    return code, bytes(factor.view(torch.uint8).tolist())


PLAIN_REDUCTIONS = {
    (dtype, number): (data_type, code)
    for dtype, data_type in _TYPES.items()
    for number, name in _OPS.items()
    if name != "scaled_sum" and (code := _operator(dtype, name)) is not None
}
"""The type and operator codes for a dtype and a `ReduceOp` hash, for calls with no factor."""
