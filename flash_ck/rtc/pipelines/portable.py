"""The pipeline on MFMA, WMMA and mma.sync, which every target has."""

from typing import ClassVar, TypeVar

from flash_ck.rtc.pipelines import amd_tiles, fp32_tiles, jvp_tiles, nvidia_tiles
from flash_ck.rtc.pipelines.features import Features
from flash_ck.rtc.pipelines.pipeline import Pipeline
from flash_ck.rtc.pipelines.tiling import Tiling
from flash_ck.rtc.toolchain.targets import Target

_PAGE_RUN = 16  # it divides every tile of keys, and the page sizes that servers use

_Tables = TypeVar("_Tables")


def _by_family(cdna: _Tables, rdna: _Tables, nvidia: _Tables) -> dict[str, _Tables]:
    amd = {"cdna2": cdna, "cdna3": cdna, "cdna4": cdna, "rdna3": rdna, "rdna4": rdna}
    return amd | {"ampere": nvidia, "hopper": nvidia}


class Portable(Pipeline):
    name, params, persistent = "portable", "AttentionParams", False
    tables: ClassVar = {
        "cdna2": amd_tiles.CDNA2,
        "cdna3": amd_tiles.CDNA3,
        "cdna4": amd_tiles.CDNA4,
        "rdna3": amd_tiles.RDNA3,
        "rdna4": amd_tiles.RDNA4,
        "ampere": nvidia_tiles.AMPERE,
        "hopper": nvidia_tiles.AMPERE,
    }
    fp32_tables: ClassVar = _by_family(fp32_tiles.CDNA, fp32_tiles.RDNA, fp32_tiles.NVIDIA)
    jvp_tables: ClassVar = _by_family(jvp_tiles.CDNA, jvp_tiles.RDNA, jvp_tiles.NVIDIA)

    def threads(self, problem: Features, target: Target, tiling: Tiling) -> int:
        return tiling.waves * target.wave_size

    def wave_rows(self, problem: Features, tiling: Tiling) -> int:
        rows = tiling.keys * tiling.waves_per_key if problem.op == "bwd" else tiling.queries * tiling.waves_per_query
        return rows // tiling.waves

    def resident_blocks(self, tiling: Tiling) -> int:
        return tiling.occupancy if tiling.widens_late else max((4 if tiling.stages > 2 else 8) // tiling.waves, 1)

    def _looks_up_runs(self, tiling: Tiling) -> bool:
        """Whether keys share a look at the block table. Only a lone wave has lanes that copy several rows of a run."""
        return tiling.waves == 1

    def _own_refusal(self, problem: Features, tiling: Tiling) -> str | None:
        if tiling.whole and not problem._short:
            return "it is for the library's own launches, on short sequences"
        if tiling.widens_late and problem.cache_dtype == problem.dtype:
            return "it is for an fp8 cache under a 16-bit q"
        if tiling.widens_late and problem.shared_values:
            return "it reads the values from a tile of their own"
        if problem.indexed and tiling.keys > 64:
            return "a wave tests at most 64 chosen keys at once"
        if tiling.widens_late and problem.loads_pieces:
            return "its copies need rows of whole, aligned 16-byte cells"
        if tiling.stages > 2 and problem.reworks_values and not tiling.widens_late:
            return "these values go through registers, which hold one tile and not several"
        return None

    def _own_config(self, problem: Features, tiling: Tiling) -> dict[str, int]:
        shared = {
            "kWaves": tiling.waves,
            "kOccupancy": tiling.occupancy,
            "kAsync": tiling.asynchronous,
            "kOnDemand": tiling.on_demand,
        }
        if problem.op == "bwd":
            return shared | {
                "kKeysInRegisters": tiling.keys_in_registers,
                "kValuesInRegisters": tiling.keys_in_registers or tiling.values_in_registers,
                "kTransposedImages": tiling.transposed_images,
                "kWavesPerKey": tiling.waves_per_key,
                "kQuerySlices": tiling.query_slices,
                "kSpreadsDq": tiling.spreads_dq,
                "kWhole": tiling.whole,
            }
        in_runs = self._looks_up_runs(tiling) and problem.page_size % _PAGE_RUN == 0 and not problem.indexed
        return shared | {
            "kPageRun": 0 if not problem.page_size else _PAGE_RUN if in_runs else 1,
            "kWavesPerQuery": tiling.waves_per_query,
            "kColumnMajorValues": problem.column_major_values,
            "kKeyLoadBytes": problem.key_load_bytes,
            "kValueLoadBytes": problem.value_load_bytes,
            "kLooksAhead": tiling.looks_ahead,
            "kOneBuffer": tiling.one_buffer,
            "kWidensLate": tiling.widens_late,
        }
