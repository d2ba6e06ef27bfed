"""The manual's Python runs, and its pictures of masks are what the library computes."""

import re
from pathlib import Path

import pytest
import torch

import flash_ck

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(
    "page", ["../README.md", "api.md", "masks.md", "inference.md", "customising.md", "migration.md", "compiling.md"]
)
def test_python_blocks_run(page):
    """The blocks of a page share their variables, and hold assertions of their own."""
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)
    assert blocks
    if any("import transformers" in block for block in blocks):
        pytest.importorskip("transformers", minversion="5.17")
    variables = {}
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{page}, block {number}", "exec"), variables)


def pictures(kind, width):
    """A figure has pictures side by side, each so many columns wide, with what it shows above it."""
    for figure in re.findall(rf"^```{kind}\n(.*?)^```", (DOCS / "masks.md").read_text(), re.M | re.S):
        lines = figure.splitlines()
        for start in range(0, max(map(len, lines)), width):
            cells = [cell for line in lines if (cell := line[start : start + width].strip())]
            heading = ", ".join(cell for cell in cells if cell.strip("#+. "))
            yield pytest.param(heading, [cell.split() for cell in cells if not cell.strip("#+. ")], id=heading)


@pytest.mark.parametrize(("keywords", "rows"), list(pictures("text", 30)))
def test_mask_pictures(keywords, rows):
    q, v = torch.zeros(1, len(rows), 1, len(rows[0])), torch.eye(len(rows[0]))[None, :, None]
    weights = flash_ck.flash_attn_func(q, v, v, **eval(f"dict({keywords})"))[0, :, 0]
    assert [["#" if weight else "." for weight in row] for row in weights] == rows


@pytest.mark.parametrize(("expression", "rows"), list(pictures("tiles", 36)))
def test_tile_pictures(expression, rows):
    index = torch.arange(1024)
    shares = eval(expression, {"i": index[:, None], "j": index}).view(8, 128, 8, 128).float().mean((1, 3))
    assert [[{0: ".", 1: "#"}.get(share, "+") for share in row] for row in shares.tolist()] == rows
