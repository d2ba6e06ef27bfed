"""What a release wrote for its users still opens, and means the same."""

import json

import pytest
import torch
from torch.torch_version import TorchVersion

import flash_ck
from flash_ck.backends import kernels
from tests.released import stored


def call_as_tuned(flags):
    """A user's call, with other lengths of the same class."""
    batch, keys, page = flags["batch"], flags.get("seqlen-k", flags["seqlen"] - 3), flags.get("page-size")
    q = torch.randn(batch, max(flags["seqlen"] - 3, 1), flags["heads"], 64, dtype=torch.bfloat16)
    k = torch.randn(batch, keys, flags["kv-heads"], 64, dtype=torch.bfloat16)
    if page:
        pool = k.view(-1, page, *k.shape[2:])
        flash_ck.flash_attn_with_kvcache(q, pool, pool, block_table=torch.arange(len(pool)).view(batch, -1))
    elif flags["op"] == "fwd":
        flash_ck.flash_attn_func(q, k, k, causal=flags.get("causal", False))
    else:
        flash_ck.flash_attn_func(q.requires_grad_(), k, k).sum().backward()


@pytest.mark.parametrize("case", stored.TUNED)
@pytest.mark.parametrize("target", stored.TUNED_TARGETS)
def test_calls_choose_the_stored_winners(release, monkeypatch, target, case):
    monkeypatch.setenv("FLASH_CK_TUNING_FILE", str(release / "tuning.json"))
    monkeypatch.setenv("FLASH_CK_CPU_BACKEND", f"sim:{target}")
    results = json.loads((release / "tuning.json").read_text())["results"]
    result = [each for each in results if target in each["device"]][list(stored.TUNED).index(case)]
    kernels.for_host.cache_clear()  # a backend keeps its choices
    with kernels.record() as launched:
        call_as_tuned(stored.TUNED[case])
    kernels.for_host.cache_clear()

    names = [solution.name for solution in launched[-1].problem.solutions(target)]
    assert launched[-1].name == result["solution"] != names[0]
    assert set(result["microseconds"]) <= set(names)


@pytest.mark.parametrize("name", stored.programs())
def test_exported_programs_give_the_same_results(release, name):
    if torch.__version__ < TorchVersion(writer := json.loads((release / "surface.json").read_text())["torch"]):
        pytest.skip(f"torch does not promise to read what its later version {writer} wrote")
    program = torch.export.load(release / f"{name}.pt2")
    found = stored.outcome(program.module(), program.example_inputs[0])
    torch.testing.assert_close(found, torch.load(release / "outcomes.pt")[name])
