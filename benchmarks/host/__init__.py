"""What the host costs: an eager call, a whole model, and waiting for the compiler."""
