"""What is measured, and which ratios are reported."""

from benchmarks.suites.models import MODELS
from benchmarks.suites.papers import BIAS, DENSE, FEATURES, INFERENCE
from benchmarks.suites.parts import DIRECTIONS, Case, Comparison
from benchmarks.suites.precision import PRECISION
from benchmarks.suites.sparse import MASKS
from benchmarks.suites.wide import WIDE

__all__ = ["DIRECTIONS", "SUITES", "Case", "Comparison"]

SUITES = {
    "dense": DENSE,
    "inference": INFERENCE,
    "bias": BIAS,
    "features": FEATURES,
    "models": MODELS,
    "masks": MASKS,
    "wide": WIDE,
    "precision": PRECISION,
}
