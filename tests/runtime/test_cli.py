"""`python -m flash_ck`, and the tuning file."""

import json
import subprocess
import sys

import pytest
import torch

import flash_ck
from flash_ck import _C, cli, rtc
from flash_ck.backends import kernels
from flash_ck.rtc import tuning
from flash_ck.rtc.toolchain import cache, compilers
from tests.toolchains import require_compiler

TUNE = ["tune", "--op", "fwd", "--batch", "1", "--seqlen", "100", "--heads", "1", "--head-dim", "64"]
# As release 0.1 wrote it. Every later release must read this.
VERSION_1 = """{"version": 1, "results": [{"device": "a GPU (gfx942)",
 "problem": {"op": "fwd", "dtype": "bfloat16", "head_dim": 64, "value_dim": 64, "cache_dtype": "bfloat16",
  "causal": true, "seqlen_q": 128, "seqlen_k": 128},
 "solution": "portable 256x64 waves=8 block_size=32 stages=2 occupancy=2 queries_in_registers",
 "microseconds": {"portable 128x32": 5.0, "portable 128x64": 6.0}}]}"""
WINNER = json.loads(VERSION_1)["results"][0]["solution"]
TUNED = rtc.Problem(op="fwd", dtype="bfloat16", head_dim=64, causal=True, seqlen_q=128, seqlen_k=128)


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASH_CK_TUNING_FILE", str(path := tmp_path / "tuning" / "results.json"))
    path.parent.mkdir()
    return path


@pytest.fixture
def device(monkeypatch):
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setenv("FLASH_CK_CPU_BACKEND", "sim:gfx942")
    return "cpu"


def test_info_runs_as_a_module():
    result = subprocess.run([sys.executable, "-m", "flash_ck", "info"], capture_output=True, text=True)
    assert result.returncode == 0 and torch.__version__ in result.stdout and str(cache.root()) in result.stdout


def test_info_says_how_to_mend(tuning_file, capsys):
    tuning_file.write_text("{")
    assert cli.main(["info"]) == 1
    assert "mend it or remove it" in capsys.readouterr().out


def test_selftest_passes_and_can_fail(device, capsys, monkeypatch):
    assert cli.main(["selftest", "-k", "decode, split|append"]) == 0
    assert "0 failed" in capsys.readouterr().out
    forward = kernels.Kernels.forward
    monkeypatch.setattr(
        kernels.Kernels,
        "forward",
        lambda self, call, *rest: forward(self, call._replace(scale=call.scale * 1.02), *rest),
    )
    assert cli.main(["selftest", "-k", "decode, split"]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(
    ("command", "remedy"), [("selftest", "FLASH_CK_CPU_BACKEND"), ("tune", "info"), ("compile", "--target")]
)
def test_commands_without_a_gpu_explain(command, remedy, capsys):
    assert cli.main([command]) == 1
    assert remedy in capsys.readouterr().err


def test_later_runs_use_what_tune_stored(device, tuning_file):
    assert cli.main(TUNE) == 0
    stored = json.loads(tuning_file.read_text())
    (result,) = stored["results"]
    times = result["microseconds"]
    assert len(times) >= 3 and times[result["solution"]] == min(times.values())

    # Whichever won, the last of the list is not the default.
    result["solution"] = list(times)[-1]
    tuning_file.write_text(json.dumps(stored))
    tuning._winners.cache_clear()
    _C.forget_choices()
    q = torch.randn(3, 97, 1, 64, dtype=torch.bfloat16, device=device)
    with kernels.record() as launched:
        flash_ck.flash_attn_func(q, q, q)
        flash_ck.flash_attn_func(q, q, q, causal=True)
    assert [solution.name for solution in launched] == [list(times)[-1], next(iter(times))]


def test_tune_takes_sparse_mla(device, tuning_file):
    shape = "--batch 1 --seqlen 1 --seqlen-k 64 --heads 16 --kv-heads 1 --head-dim 576 --value-dim 512"
    assert cli.main(["tune", *shape.split(), "--shared-values", "--topk", "20"]) == 0
    (result,) = tuning.results(tuning_file)
    assert result["problem"].items() >= {"op": "fwd", "shared_values": True, "indexed": True}.items()


def test_version_1_is_read_and_kept_whole(tuning_file):
    tuning_file.write_text(VERSION_1)
    assert tuning.winner("a GPU (gfx942)", TUNED) == WINNER
    assert tuning.winner("another GPU (gfx942)", TUNED) is None
    for times in ({"a": 2.0, "b": 1.0}, {"a": 1.0, "b": 2.0}):
        tuning.store("another GPU (gfx942)", TUNED, times)
    old, new = tuning.results(tuning_file)
    assert old == json.loads(VERSION_1)["results"][0] and new["solution"] == "a"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_the_file_is_read_as_editors_save_it(tuning_file, encoding):
    tuning_file.write_text(VERSION_1, encoding, newline="\r\n")
    assert tuning.winner("a GPU (gfx942)", TUNED) == WINNER


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"causal": true', '"causal": true, "dropout": false, "page_size": 0, "bias_dtype": null'),
        ('"value_dim": 64, "cache_dtype": "bfloat16",', ""),
        ('"seqlen_k": 128', '"seqlen_k": 100'),
        ('"dtype": "bfloat16"', '"dtype": "torch.bfloat16"'),
    ],
)
def test_an_edit_that_means_the_same_is_honoured(tuning_file, caplog, old, new):
    tuning_file.write_text(VERSION_1.replace(old, new))
    assert old in VERSION_1 and tuning.winner("a GPU (gfx942)", TUNED) == WINNER and not caplog.records
    tuning.store("a GPU (gfx942)", TUNED, {"a": 1.0})
    assert len(tuning.results(tuning_file)) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [("256x64 ", "256x46 "), ('"causal"', '"casual"'), ("true", '"yes"'), ("(gfx942)", "(gfx924)"), ('"fwd"', '"fw"')],
)
def test_a_mistyped_result_draws_one_warning_and_spares_the_others(tuning_file, caplog, old, new):
    results = [json.loads(text)["results"][0] for text in (VERSION_1, VERSION_1.replace(old, new))]
    tuning_file.write_text(json.dumps({"version": 1, "results": results}))
    assert [tuning.winner("a GPU (gfx942)", TUNED) for _ in range(2)] == [WINNER] * 2
    (warning,) = caplog.messages
    assert f"result 2 of {tuning_file}" in warning and new.strip('"() ') in warning


def test_a_link_is_written_through(tuning_file, tmp_path):
    (shared := tmp_path / "shared.json").write_text(VERSION_1)
    shared.chmod(0o664)
    tuning_file.symlink_to(shared)
    tuning.store("another GPU (gfx942)", TUNED, {"a": 1.0})
    assert tuning_file.is_symlink() and len(tuning.results(shared)) == 2 and shared.stat().st_mode & 0o777 == 0o664


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2, "results": []}', '{"version": 1, "results": [{}]}'])
def test_an_unreadable_file_is_ignored_and_never_overwritten(text, device, tuning_file, capsys):
    tuning_file.write_text(text)
    assert tuning.winner("a GPU (gfx942)", TUNED) is None
    assert cli.main(TUNE) == 1
    assert str(tuning_file) in capsys.readouterr().err and tuning_file.read_text() == text


def test_a_compiled_cache_serves_calls_until_it_is_cleared(idle_gpu, tmp_path, monkeypatch, capsys):
    require_compiler("sm_80")
    monkeypatch.setenv("FLASH_CK_CACHE_DIR", str(tmp_path))
    assert cli.main(["compile", "--target", "sm_80", "--head-dim", "16", "--features", "dropout"]) == 0

    def no_compiler(arch):
        raise rtc.CompilerNotFound("none")

    monkeypatch.setattr(compilers, "compiler_for", no_compiler)
    needed = idle_gpu("sm_80", compiles=True).kernels
    for length in (1, 40, 700):
        q = torch.zeros(1, length, 2, 16, dtype=torch.bfloat16, requires_grad=True)
        flash_ck.flash_attn_func(q, q, q, dropout_p=0.5, return_attn_probs=True)[0].sum().backward()
    entries = int(capsys.readouterr().out.split()[0])
    assert 7 <= len(needed) <= entries

    (stranger := tmp_path / "v1" / "notes" / "mine" / "to-keep").parent.mkdir(parents=True)
    stranger.touch()
    assert cli.main(["cache", "--clear"]) == 0
    assert f"removed {entries} entries" in capsys.readouterr().out and stranger.exists()
    with pytest.raises(rtc.CompilerNotFound):
        needed[0].compile("sm_80")


def test_compile_refuses_an_unknown_feature(capsys):
    with pytest.raises(SystemExit):
        cli.main(["compile", "--target", "gfx942", "--features", "dropuot"])
    assert "dropuot" in capsys.readouterr().err
