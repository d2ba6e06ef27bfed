"""Trains a MeanFlow model, which turns noise into a sample in one step. Its target needs the model's own JVP.

A sample is a set of points on a circle of a random radius, so the points must attend to one another to agree on it.
"""

import argparse
import math

import torch
from gpt import default_device, default_dtype
from torch import Tensor, nn

import flash_ck

HEADS, HEAD_DIM = 2, 64
WIDTH = HEADS * HEAD_DIM


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mlp = nn.Sequential(nn.Linear(2 * WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        seen = flash_ck.flash_attn_qkvpacked_func(self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)))
        return x + self.mlp(torch.cat([x, seen.flatten(2)], -1))


class MeanVelocity(nn.Module):
    """From time t back to time r, where the data is at 0 and the noise at 1."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers, self.dtype = nn.Sequential(nn.Linear(4, WIDTH), Block(), Block(), nn.Linear(WIDTH, 2)), dtype

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        times = torch.cat([t, t - r], -1).expand_as(z)
        with torch.autocast(z.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.layers(torch.cat([z, times], -1)).float()


def circles(batch: int, points: int, device: torch.device) -> Tensor:
    angles = 2 * math.pi * torch.rand(batch, points, device=device)
    return (1 + 2 * torch.rand(batch, 1, 1, device=device)) * torch.stack([angles.cos(), angles.sin()], -1)


def squared_errors(model: MeanVelocity, x: Tensor) -> Tensor:
    noise = torch.randn_like(x)
    r, t = torch.rand(2, len(x), 1, 1, device=x.device).sort(0).values
    r = r.where(torch.rand_like(r) < 0.25, t)  # most samples are plain flow matching
    z, velocity = torch.lerp(x, noise, t), noise - x
    # One kernel gives each attention's output and its tangent. Only the output takes a backward pass.
    mean, along_path, *_ = torch.func.jvp(model, (z, r, t), (velocity, torch.zeros_like(r), torch.ones_like(t)))
    return (mean - (velocity - (t - r) * along_path).detach()).square().mean((1, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--points", type=int, default=32)
    options = parser.parse_args()

    torch.manual_seed(0)
    dtype = getattr(torch, options.dtype or default_dtype(options.device))
    model = MeanVelocity(dtype).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in range(options.steps):
        errors = squared_errors(model, circles(options.batch, options.points, options.device))
        (errors / (errors.detach() + 1)).mean().backward()  # a large tangent must not rule its batch
        optimizer.step()
        optimizer.zero_grad()
        if step % max(options.steps // 10, 1) == 0:
            print(f"step {step:>5}  error {errors.median().item():.3f}")

    noise, time = (
        torch.randn(256, options.points, 2, device=options.device),
        torch.ones(256, 1, 1, device=options.device),
    )
    with torch.no_grad():
        for name, x in (("noise", noise), ("one step later", noise - model(noise, 0 * time, time))):
            radii = x.norm(dim=-1)
            print(f"{name}: a radius of {radii.mean():.2f}, which varies by {radii.std(1).mean():.2f} within a set")


if __name__ == "__main__":
    main()
