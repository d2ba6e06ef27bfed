"""Shows the kernel cache, or clears it."""

import argparse

from flash_ck.rtc.toolchain import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove every kernel; tuning results are kept")


def run(options: argparse.Namespace) -> int:
    contents = cache.contents()
    print(cache.root())
    for kind, paths in contents.items():
        print(f"  {kind:<12}{len(paths):>6} entries{sum(path.stat().st_size for path in paths) / 2**20:>9.1f} MiB")
    if not contents:
        print("  empty")
    if options.clear:
        cache.clear()
        print(f"removed {sum(map(len, contents.values()))} entries")
    return 0
