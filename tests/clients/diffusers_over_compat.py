"""Unmodified diffusers over compat: a small Flux transformer on each flash backend, against its native one."""

import copy
import sys
from unittest import mock

import torch
from diffusers import FluxTransformer2DModel
from diffusers.models import attention_dispatch

import flash_ck.backends

device = sys.argv[1]
if device == "cpu":  # diffusers registers this op for GPUs alone
    op = attention_dispatch._wrapped_flash_attn_3
    op.register_kernel("cpu")(op._init_fn)

torch.manual_seed(0)
sizes = {"attention_head_dim": 64, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
model = FluxTransformer2DModel(in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(16, 24, 24), **sizes)
model = model.bfloat16().to(device)
inputs = {"hidden_states": (2, 40, 4), "encoder_hidden_states": (2, 9, 32), "pooled_projections": (2, 32)}
inputs |= {"timestep": (2,), "img_ids": (40, 3), "txt_ids": (9, 3)}
inputs = {name: torch.randn(shape, device=device).bfloat16() for name, shape in inputs.items()}

with torch.no_grad():
    exact = copy.deepcopy(model).double()(**{name: x.double() for name, x in inputs.items()}).sample
    plain = model(**inputs).sample
    for name in ("flash", "flash_varlen", "_flash_3", "_flash_varlen_3"):
        model.set_attention_backend(name)
        with mock.patch.object(flash_ck.backends, "select", wraps=flash_ck.backends.select) as select:
            found = model(**inputs).sample
        assert select.call_count == 2 and (found - exact).norm() <= 2 * (plain - exact).norm(), name
