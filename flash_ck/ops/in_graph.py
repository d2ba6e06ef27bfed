"""Makes torch.compile's tracer call our `Function`s as they are. It would inline them, and lose `vmap` and `jvp`."""

import torch

from flash_ck.ops.derivatives import UNTRACED, Transformable

torch.compiler.allow_in_graph([*Transformable.__subclasses__(), *UNTRACED])
