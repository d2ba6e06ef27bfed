"""The benchmarks' code and arithmetic. Nothing here judges a time."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import flash_ck
from benchmarks import report
from benchmarks.__main__ import main
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.host.__main__ import main as host_main
from benchmarks.runner import Measurement, Row
from benchmarks.suites import SUITES, Comparison
from benchmarks.workloads import Workload
from flash_ck.cli import timing
from tests.support import layouts


def run(tmp_path, suite, *arguments):
    status = main([suite, "--tiny", "--output", str(tmp_path / "results.json"), *arguments])
    return status, json.loads((tmp_path / "results.json").read_text())["suites"][suite]["rows"]


@pytest.mark.parametrize(
    "suite, cases",
    [
        ("dense", "d64-1k"),
        ("inference", "16x|[a-z]$"),
        ("bias", "bias"),
        ("bias", "mod"),
        ("features", ""),
        ("models", "clip|cross|window$|packed|swin|bert|speculative-4|paged"),
        ("masks", ""),
        ("wide", "vae|16x2|sparse"),
        ("precision", ""),
    ],
)
def test_every_suite_runs_and_agrees_with_its_peers(suite, cases, tmp_path):
    status, rows = run(tmp_path, suite, "--cases", cases)
    assert [row["faults"] for row in rows] == [{}] * len(rows) and status == 0
    assert all(row["measured"] for row in rows)


def test_a_failing_peer_is_skipped_and_a_wrong_result_is_a_fault(tmp_path, monkeypatch):
    monkeypatch.setitem(CONTENDERS, "cudnn", Contender(lambda work, x: 1 / 0))
    monkeypatch.setitem(CONTENDERS, "fa2", Contender(lambda work, x: x.v.clone))
    status, [row] = run(tmp_path, "dense", "-k", "d64-1k-full", "-d", "fwd", "-c", "ck,cudnn,fa2")
    assert (status, list(row["skipped"]), list(row["faults"])) == (1, ["cudnn"], ["fa2"])


def test_rocms_peers_are_called_as_they_need(tmp_path, monkeypatch):
    def as_aiter(function):
        def call(q, *tensors, deterministic=True, return_lse=False, **options):
            assert not deterministic and (return_lse or not q.requires_grad)
            out = function(q, *tensors, **options)
            return (out, None) if return_lse else out

        return call

    def as_flash_attn(function):
        return lambda *tensors, **options: function(*tensors, **options)

    for module, wrap in (("aiter", as_aiter), ("flash_attn", as_flash_attn)):
        names = ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{n: wrap(getattr(flash_ck, n)) for n in names}))
    status, rows = run(tmp_path, "features", "-k", "varlen|window|alibi", "-c", "ck,aiter,flash_attn")
    assert status == 0 and [list(row["measured"]) for row in rows] == [["ck", "aiter", "flash_attn"]] * 6
    status, [row] = run(tmp_path, "inference", "-k", "16x", "-c", "ck,flash_attn")
    assert status == 0 and list(row["measured"]) == ["ck", "flash_attn"]


def test_flash_attention_3_is_given_each_layout_as_varlen(tmp_path, monkeypatch):
    def varlen(q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, *, causal, window_size, fa_version, **keys):
        offsets = keys["cu_seqlens_k"] if "cu_seqlens_k" in keys else layouts.cumulative(keys.pop("seqused_k"))
        options = {"causal": causal, "window_size": window_size or (-1, -1), "block_table": keys.get("block_table")}
        return flash_ck.flash_attn_varlen_func(q, k, v, cu_seqlens_q, offsets, max_seqlen_q, max_seqlen_k, **options)

    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", SimpleNamespace(flash_attn_varlen_func=varlen))
    status, rows = run(tmp_path, "models", "-k", "sdxl|gpt-oss|sft|speculative-4|mixed", "-d", "fwd", "-c", "ck,fa3")
    assert status == 0 and [list(row["measured"]) for row in rows] == [["ck", "fa3"]] * 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="the selftest would pass")
def test_without_a_suite_the_report_holds_the_selftest_and_every_suite(tmp_path):
    one_of_each = "d64-1k-full|mixed|fixed|d96|prefix|d512-vae|vmap"
    status = main(["--tiny", "-k", one_of_each, "-c", "ck,mask_mod", "-o", str(tmp_path / "report.json")])
    found = json.loads((tmp_path / "report.json").read_text())
    assert list(found["suites"]) == list(SUITES)
    assert (status, found["selftest"]["passed"]) == (1, False) and "no GPU" in found["selftest"]["output"][-1]


@pytest.mark.parametrize(
    "part, rows, figure",
    [("calls", 7, "ck us"), ("llama", 5, "ratio"), ("packed", 1, "ratio"), ("stalls", 2, "s in all")],
)
def test_every_part_of_the_host_benchmark_runs(part, rows, figure, tmp_path):
    if part != "calls":
        pytest.importorskip("transformers", minversion="5.17")
    host_main([part, "--tiny", "--output", str(tmp_path / "host.json")])
    found = json.loads((tmp_path / "host.json").read_text())["parts"][part]
    assert [figures[figure] > 0 for figures in found.values()] == [True] * rows


@pytest.mark.parametrize("suite", SUITES)
def test_every_comparison_can_be_measured(suite):
    measured = Measurement(1.0, 1.0, None, 1)
    rows = [Row(case.name, "fwd", dict.fromkeys(case.contenders, measured)) for case in SUITES[suite].cases]
    assert all(report.outcomes([each], rows) for each in SUITES[suite].comparisons)


@pytest.mark.parametrize("window", [None, 3, 100])
def test_flops_count_the_visible_scores(window):
    band = torch.ones(20, 20).tril().triu(-(window or 20))
    work = Workload(2, 20, 20, 4, 2, 64, 32, causal=True, window=window)
    assert work.flops("fwd") == 2 * 4 * band.sum() * 2 * (64 + 32)
    assert replace(work, causal=False, window=None).flops("bwd") == 2.5 * 2 * 4 * 400 * 2 * (64 + 32)


def test_flops_count_cached_keys_padding_and_patterns():
    def scores(batch, queries, keys, **more):
        return Workload(batch, queries, keys, 1, 1, 1, 1, **more).flops("fwd") / 4

    assert scores(3, 4, 20, layout="mixed", causal=True, prefills=2, cached=10) == 2 * (11 + 12 + 13 + 14) + 20
    assert scores(1, 16, 16, mask="prefix") == 16 * 17 / 2 + 1  # the first query sees the second key too
    assert 50 * 10 * 2 < scores(50, 10, 10, shortest=2) < 50 * 10 * 10


def test_varlen_lengths_fill_the_batch():
    lengths = [queries for queries, _ in Workload(4, 8192, 8192, 1, 1, 64, 64, layout="varlen").sequences()]
    assert (sum(lengths), max(lengths)) == (32768, 8192) and 16 <= min(lengths) < 32


def test_comparisons_take_the_best_baseline_case_by_case():
    def row(**seconds):
        return Row("case", "fwd", {name: Measurement(took, 1.0, None, None) for name, took in seconds.items()})

    rows = [row(ck=1, a=8, b=9), row(ck=4, a=3, b=2)]
    mean = Comparison("", "", "ck", ["a", "b", "absent"])
    found = report.outcomes([mean, replace(mean, worst=True), replace(mean, worst=True, metric="time")], rows)
    assert [each.ratio for each in found] == [pytest.approx(2), 0.5, 2]
    assert found[0].label == "ck/a|b"


def test_a_race_rotates_its_order_and_takes_medians():
    order = []

    def timer(name, seconds):
        return lambda span: order.append(name) or seconds.pop(0)

    timers = {"a": timer("a", [9, 1, 50, 2]), "b": timer("b", [9, 5, 4, 3])}
    assert timing.race(timers, timing.Effort(rounds=3, rest=0, span=0)) == {"a": 2, "b": 4}
    assert "".join(order[2:]) == "abbaab"
