"""Makes torch.compile's tracer call our `Function`s as they are. It would inline them, and lose `vmap` and `jvp`."""

import torch

from flash_ck.ops.derivatives import Transformable

for _function in Transformable.__subclasses__():
    torch.compiler.allow_in_graph(_function)
