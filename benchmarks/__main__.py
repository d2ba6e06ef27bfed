"""Times flash_ck beside its peers, on random data, bf16 unless a case says otherwise, by graph replay.

A row gives each contender's rate, the first one's time and peak memory, and ratios. A suite ends with the geometric
mean, or the worst, of those ratios. Compare figures only within one run.

With no suite named, it runs the selftest and then all of them: one file then tells how flash_ck does on a new GPU.
"""

import argparse
import json
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import machine, report
from benchmarks.contenders import CONTENDERS
from benchmarks.runner import Row, Runner
from benchmarks.suites import DIRECTIONS, SUITES, Case
from flash_ck.cli import timing

_RESULTS_VERSION = 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; or all")
    add("-k", "--cases", default="", type=re.compile, metavar="REGEX", help="only the cases whose names match")
    add("-c", "--contenders", type=lambda text: text.split(","), metavar="A,B", help=f"of {', '.join(CONTENDERS)}")
    add("-d", "--direction", choices=DIRECTIONS)
    add("-o", "--output", type=Path, default=Path("build/benchmarks.json"), help="default: %(default)s")
    add(
        "--quick",
        action="store_true",
        help="fewer and shorter timings, and no aiter, FlashAttention-3, -4 or flex unless they are named",
    )
    add("--tiny", action="store_true", help="run everything once at a tiny size, on the CPU if there is no GPU")
    add("--list", action="store_true", help="print the chosen cases, and run nothing")
    return parser


def _chosen(cases: Sequence[Case], options: argparse.Namespace) -> list[Case]:
    hurried = options.quick or options.tiny
    wanted = options.contenders or [name for name, each in CONTENDERS.items() if not (hurried and each.slow_start)]
    narrowed = (
        replace(
            case,
            contenders=[name for name in case.contenders if name in wanted],
            directions=[direction for direction in case.directions if options.direction in (None, direction)],
        )
        for case in cases
    )
    return [case for case in narrowed if options.cases.search(case.name) and case.contenders and case.directions]


def _run(suites: dict[str, list[Case]], runner: Runner, output: Path, selftest: bool) -> int:
    environment = machine.environment(runner.device)
    results = {"version": _RESULTS_VERSION, **environment, **asdict(runner.effort), "tiny": runner.tiny, "suites": {}}
    output.parent.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        """After every step, so that a run which is cut short keeps what it has."""
        output.write_text(json.dumps(results, indent=1) + "\n")

    faults = 0
    if selftest:
        print("running the selftest", flush=True)
        results["selftest"] = tested = machine.selftest()
        print(*tested["output"], sep="\n")
        faults += not tested["passed"]
        save()

    start = time.perf_counter()
    runner.compile_ahead([case for cases in suites.values() for case in cases])
    setting = ", ".join(f"{name} {value}" for name, value in environment.items())
    print(f"{setting}; warmed up in {time.perf_counter() - start:.0f} s", flush=True)

    noted: set[tuple[str, str]] = set()
    for suite, cases in suites.items():
        comparisons = SUITES[suite].comparisons
        rows: list[Row] = []
        for case, direction in ((each, direction) for each in cases for direction in each.directions):
            rows.append(row := runner.run(case, direction))
            lines = [report.format_row(row, comparisons)]
            lines += [f"  skipped {name}: {why}" for name, why in row.skipped.items() if (name, why) not in noted]
            lines += [f"  FAULT in {name}: {why}" for name, why in row.faults.items()]
            print(*lines, sep="\n", flush=True)
            noted.update(row.skipped.items())
            faults += len(row.faults)
            outcomes = report.outcomes(comparisons, rows)
            results["suites"][suite] = {"rows": [*map(asdict, rows)], "ratios": [*map(asdict, outcomes)]}
            save()
        print(f"{suite}:", *map(report.format_outcome, outcomes), sep="\n", flush=True)
    print(f"{time.perf_counter() - start:.0f} s; the results are in {output}")
    return 1 if faults else 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if unknown := set(options.contenders or ()) - set(CONTENDERS):
        parser.error(f"no contender is named {', '.join(sorted(unknown))}; there are {', '.join(CONTENDERS)}")
    if unknown := set(options.suites) - {*SUITES, "all"}:
        parser.error(f"no suite is named {', '.join(sorted(unknown))}; there are {', '.join(SUITES)} and all")
    names = SUITES if "all" in options.suites or not options.suites else options.suites
    suites = {name: cases for name in names if (cases := _chosen(SUITES[name].cases, options))}
    if not suites:
        parser.error("no case passes these filters")
    if options.list:
        for suite, cases in suites.items():
            for case in cases:
                print(f"{suite:<10}{case.name:<21}{','.join(case.directions):<9}{','.join(case.contenders)}")
        return 0
    device = machine.device(parser, options.tiny)
    effort = timing.ONCE if options.tiny else timing.QUICK if options.quick else timing.THOROUGH
    return _run(suites, Runner(device, effort, options.tiny), options.output, selftest=not options.suites)


if __name__ == "__main__":
    sys.exit(main())
