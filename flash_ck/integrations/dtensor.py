"""Attention on DTensors. Batch entries and heads are independent, so shards of them need no communication."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from flash_ck import autograd
from flash_ck.call import Attention
from flash_ck.mods.program import with_first_indices

__all__ = ["register"]

_BATCH, _HEADS = 0, 1
# Each tensor's axes for the batch and the heads, counted from the end, as broadcasting does. The rest have neither.
_AXES: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(("q", "k", "v", "qv", "out"), (-4, -2)),
    **dict.fromkeys(("bias", "attn_mask", "random_bytes"), (-4, -3)),
    **dict.fromkeys(("alibi_slopes", "q_descale", "k_descale", "v_descale"), (-2, -1)),
    **dict.fromkeys(("seqused_q", "seqused_k"), (-1, None)),
    "sink": (None, -1),
    "lse": (-3, -2),
}


def register() -> None:
    """Lets the dense and varlen functions take DTensors, and return them. Plain tensors count as replicated."""
    autograd.ROUTES[DTensor] = _attend


def _plan(call: Attention, q: DTensor) -> list[int | None]:
    """What each axis of the mesh divides. It follows q, where the shards come out even; the rest is gathered."""
    plan: list[int | None] = []
    left = {
        _BATCH: q.shape[0] if q.dim() == 4 else 1,
        _HEADS: q.shape[-2] if call.k.shape[-2] == 1 else call.k.shape[-2],
    }
    for axis, placement in enumerate(q.placements):
        ranks = q.device_mesh.size(axis)
        divided = {0: _BATCH, q.dim() - 2: _HEADS}.get(placement.dim) if type(placement) is Shard else None
        if divided is not None and left[divided] % ranks == 0:
            left[divided] //= ranks
            plan.append(divided)
        else:
            plan.append(None)
    return plan


def _placements(name: str, axes: int, plan: list[int | None], shape: torch.Size | None = None) -> list[Placement]:
    """With a shape, an axis of size 1 is taken to broadcast."""
    placements: list[Placement] = []
    for divided in plan:
        axis = None if divided is None else _AXES.get(name, (None, None))[divided]
        if axis is None or -axis > axes or (shape is not None and shape[axis] == 1):
            placements.append(Replicate())
        else:
            placements.append(Shard(axes + axis))
    return placements


def _local(name: str, x: Tensor, mesh: DeviceMesh, plan: list[int | None]) -> Tensor:
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    elif x.device_mesh != mesh:
        raise ValueError(f"{name} must be on q's device mesh, {mesh}, got {x.device_mesh}")
    placements = _placements(name, x.dim(), plan, x.shape)
    # Every shard adds to the gradient of a tensor that it reads whole.
    summed = [Partial() if d is not None and p.is_replicate() else p for d, p in zip(plan, placements, strict=True)]
    return x.redistribute(placements=placements).to_local(grad_placements=summed)


_with_first_indices = torch.compiler.assume_constant_result(lambda *arguments: with_first_indices(*arguments))


def _attend(call: Attention, deterministic: bool, with_random_bytes: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    assert isinstance(call.q, DTensor)
    mesh, plan = call.q.device_mesh, _plan(call, call.q)
    fields: dict[str, Any] = {"captured": [_local("captured", x, mesh, plan) for x in call.captured]}
    for name, x in zip(Attention._fields, call, strict=True):
        if isinstance(x, Tensor) and name != "rng_state":
            fields[name] = _local(name, x, mesh, plan)

    shard = [0, 0]  # this rank's, of the batch and of the heads
    coordinate: Any = mesh.get_coordinate()  # torch 2.8 cannot compile `get_local_rank`
    for axis, divided in enumerate(plan):
        if divided is not None:
            shard[divided] = shard[divided] * mesh.size(axis) + coordinate[axis]
    first_entry, first_head = shard[_BATCH] * fields["q"].shape[0], shard[_HEADS] * fields["q"].shape[-2]
    if call.mods:
        fields["mods"] = _with_first_indices(call.mods, int(first_entry), int(first_head))
    if call.rng_state is not None:
        # Ranks that share a seed must not drop the same scores of different heads.
        fields["rng_state"] = call.rng_state + (first_entry * call.q.shape[-2] + first_head)

    def distributed(name: str, x: Tensor) -> Tensor:
        return DTensor.from_local(x, mesh, _placements(name, x.dim(), plan))

    local: list[Any] = [fields.get(name, x) for name, x in zip(Attention._fields, call, strict=True)]
    out, lse, random_bytes = autograd.attend(Attention(*local), deterministic, with_random_bytes)
    random_bytes = distributed("random_bytes", random_bytes) if with_random_bytes and random_bytes is not None else None
    return distributed("out", out), distributed("lse", lse), random_bytes
