"""From a kernel's source to its binary: targets, compilers, the cache, and builds in the background."""
