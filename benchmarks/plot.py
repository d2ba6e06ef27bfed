"""Draws a suite from a file of results: `python -m benchmarks.plot RESULTS.json PICTURE.svg [--suite models]`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from benchmarks.suites.models import PEERS

# Only ours has a strong colour; the peers are told apart by lightness.
_SERIES = {
    "ck": ("flash_ck", "#d1432f"),
    "fa4": ("FlashAttention-4", "#2b4a6f"),
    "cudnn": ("cuDNN", "#6f93b8"),
    "fa2": ("FlashAttention-2 (PyTorch)", "#c3ccd6"),
}
_DIRECTIONS = {"fwd": "Forward", "bwd": "Backward"}


def _dense(rows: list[dict[str, Any]], device: str) -> Figure:
    series = {name: style for name, style in _SERIES.items() if any(name in row["measured"] for row in rows)}
    dims = list(dict.fromkeys(row["case"].split("-")[0] for row in rows))
    figure, panels = plt.subplots(2, len(dims), figsize=(11, 5), sharey=True, squeeze=False, layout="constrained")
    width = 0.8 / len(series)
    for (direction, title), line in zip(_DIRECTIONS.items(), panels, strict=True):
        line[0].set_ylabel("TFLOP/s")
        for dim, panel in zip(dims, line, strict=True):
            shown = [row for row in rows if row["direction"] == direction and row["case"].startswith(f"{dim}-")]
            for offset, (name, (label, colour)) in enumerate(series.items()):
                found = [row["measured"].get(name) for row in shown]
                rates = [each["flops"] / each["seconds"] / 1e12 if each else 0 for each in found]
                panel.bar(
                    [x + (offset + 0.5) * width - 0.4 for x in range(len(shown))],
                    rates,
                    width,
                    color=colour,
                    label=label,
                )
            panel.set_xticks(range(len(shown)), ["\n".join(row["case"].split("-")[1:]) for row in shown])
            panel.set_title(f"{title}, head dim {dim[1:]}")
            panel.set_axisbelow(True)
            panel.grid(axis="y", color="#e6e6e6")
    figure.legend(
        *panels[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=len(series), frameon=False
    )
    figure.suptitle(f"{device}, bf16, 16k tokens a batch, by sequence length")
    return figure


def _models(rows: list[dict[str, Any]], device: str) -> Figure:
    cases = list(dict.fromkeys(row["case"] for row in rows))
    figure, panels = plt.subplots(1, 2, figsize=(9, 1 + 0.22 * len(cases)), sharey=True, layout="constrained")
    for (direction, title), panel in zip(_DIRECTIONS.items(), panels, strict=True):
        for row in rows:
            seconds = {name: each["seconds"] for name, each in row["measured"].items()}
            if row["direction"] == direction and "ck" in seconds and (peers := seconds.keys() & PEERS):
                best = min(peers, key=seconds.__getitem__)
                ratio = seconds[best] / seconds["ck"]
                bar = panel.barh(cases.index(row["case"]), ratio, color=_SERIES["ck" if ratio >= 1 else "fa2"][1])
                panel.bar_label(bar, [f"{ratio:.2f}x {best}"], padding=3)
        panel.axvline(1, color="#444444", linewidth=0.8)
        panel.margins(x=0.25)
        panel.set_title(title)
    panels[0].set_yticks(range(len(cases)), cases)
    panels[0].set_ylim(len(cases) - 0.5, -0.5)
    figure.suptitle(f"{device}, bf16: flash_ck's speed over the fastest peer's")
    return figure


_FIGURES = {"dense": _dense, "models": _models}


def draw(results: Path, picture: Path, suite: str = "dense") -> None:
    stored = json.loads(results.read_text())
    if suite not in stored["suites"]:
        raise SystemExit(f"{results} has no run of the suite {suite}")
    plt.rcParams |= {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    _FIGURES[suite](stored["suites"][suite]["rows"], stored["device"]).savefig(picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--suite", choices=_FIGURES, default="dense")
    draw(**vars(parser.parse_args()))
