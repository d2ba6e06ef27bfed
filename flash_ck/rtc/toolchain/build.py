"""From an instantiation's source to its binary, through the cache."""

import time

from flash_ck.rtc.toolchain import cache, compilers, sources
from flash_ck.rtc.toolchain.binary import Binary, amd_binary, nvidia_binary
from flash_ck.rtc.toolchain.log import logger

# A lambda that stayed a call, because it is in a `rarely` branch, would take all that it captures to scratch memory.
_INLINE_RARE_CALLS = ("-mllvm", "-inline-cold-callsite-threshold=100000")
# Without -munsafe-fp-atomics a float atomicAdd is a compare-and-swap loop. It is unsafe only on fine-grained memory,
# and we add only into workspaces from torch's allocator.
_AMD_FLAGS = ("-std=c++20", "-O3", "-munsafe-fp-atomics", *_INLINE_RARE_CALLS)
# On gfx11, a v_dual_* whose halves read registers of one parity can read a stale value (llvm/llvm-project#220348).
# Not the target feature "-vopd": that also clears the generation, and the kernel is then dropped in silence.
_NO_DUAL_ISSUE = ("-mllvm", "-amdgpu-enable-vopd=0")
# On CDNA, v_pk_*_f32 cannot run beside an MFMA, not even another wave's.
_NO_PACKED_FP32 = ("-fno-slp-vectorize",)
_NVIDIA_FLAGS = ("-std=c++20", "-default-device", "--ptxas-options=-v")


def _recipe(source: str, arch: str) -> tuple[tuple[str, ...], dict[str, str], list[str]]:
    """The flags, the headers, and the cache's key."""
    amd_flags = (*_AMD_FLAGS, *_NO_DUAL_ISSUE * arch.startswith("gfx11"), *_NO_PACKED_FP32 * arch.startswith("gfx9"))
    flags = amd_flags if compilers.is_amd(arch) else _NVIDIA_FLAGS
    headers = sources.headers(source)
    return flags, headers, [arch, " ".join(flags), source, *headers, *headers.values()]


def is_cached(source: str, arch: str) -> bool:
    """By this machine's compiler, which it must have."""
    return cache.has(arch, _recipe(source, arch)[2], compilers.compiler_for(arch).identity)


def compile_kernel(source: str, arch: str) -> Binary:
    """Compiles the one kernel in `source`, or reads it from the cache. Any thread may call this.

    Each compiler has cache entries of its own, but a machine with no compiler takes any compiler's.
    """
    flags, headers, key = _recipe(source, arch)
    describe = amd_binary if compilers.is_amd(arch) else nvidia_binary

    def build() -> bytes:
        start = time.perf_counter()
        code, log = compiler.compile(source, headers, arch, flags)
        logger.info(
            "%s built %s for %s in %.1f s", compiler.name, describe(code, log), arch, time.perf_counter() - start
        )
        return log.replace("\0", "").encode() + b"\0" + code

    try:
        compiler = compilers.compiler_for(arch)
    except compilers.CompilerNotFound:
        entry = None if compilers.forced(arch) else cache.from_any_builder(arch, key)
        if entry is None:
            raise
    else:
        entry = cache.data(arch, key, build, builder=compiler.identity)
    log, _, code = entry.partition(b"\0")
    return describe(code, log.decode())
