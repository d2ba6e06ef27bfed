"""One object for each folder of csrc/kernels/pipelines, with its tile tables."""

from flash_ck.rtc.pipelines.cdna import Cdna
from flash_ck.rtc.pipelines.hopper import Hopper
from flash_ck.rtc.pipelines.pipeline import Pipeline
from flash_ck.rtc.pipelines.portable import Portable
from flash_ck.rtc.toolchain.targets import Target

_PIPELINES = (Hopper(), Cdna(), Portable())


def of(target: Target) -> list[Pipeline]:
    """In the order that they are tried."""
    return [pipeline for pipeline in _PIPELINES if target.family in pipeline.tables]
