"""Writes what the tests of this folder hold later code to. Run it in a checkout of a release:

PYTHONPATH=compat python -m tests.released.record tests/released/<commit>
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from flash_ck import cli
from flash_ck.cli import timing
from tests.released import stored, surface


def record_surface(folder):
    parts = {part: getattr(surface, part)() for part in ("names", "flags", "schemas", "solutions", "kernel_parameters")}
    lines = [
        f'"{part}": {{\n' + ",\n".join(f" {json.dumps(key)}: {json.dumps(found[key])}" for key in sorted(found)) + "\n}"
        for part, found in parts.items()
    ]
    lines += [f'"variables": {json.dumps(surface.variables())}', f'"torch": "{torch.__version__}"']
    (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_tuning(folder):
    """The simulator's times mean nothing, so the last solution wins: it is never the default."""

    def last_wins(timers, effort):
        return {name: (len(timers) - place) * 1e-6 for place, name in enumerate(timers)}

    for target in stored.TUNED_TARGETS:
        variables = {"FLASH_CK_CPU_BACKEND": f"sim:{target}", "FLASH_CK_TUNING_FILE": str(folder / "tuning.json")}
        with mock.patch.dict(os.environ, variables), mock.patch.object(timing, "race", last_wins):
            for flags in stored.TUNED.values():
                words = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in flags.items()]
                assert cli.main(["tune", "--head-dim=64", *words]) == 0
    (folder / "tuning.json.lock").unlink()


def record_programs(folder):
    torch.manual_seed(0)
    outcomes = {}
    for name, (module, *inputs) in stored.programs().items():
        outcomes[name] = stored.outcome(module, inputs)
        # torch cannot load a program in which grad mode changes round an op that has no result.
        with torch.set_grad_enabled(name != "pages"):
            program = torch.export.export(module, tuple(inputs))
        for node in (node for part in program.graph_module.modules() for node in part.graph.nodes):
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(program, folder / f"{name}.pt2")
    torch.save(outcomes, folder / "outcomes.pt")


if __name__ == "__main__":
    for record in (record_surface, record_programs, record_tuning):
        record(Path(sys.argv[1]).absolute())
