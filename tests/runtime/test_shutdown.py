"""A program's work may outlast its main thread."""

import os
import subprocess
import sys

import pytest
import torch

PROGRAM = """
import atexit, threading
import torch
import flash_ck

def work():
    q = torch.ones(1, 8, 1, 16, dtype=torch.bfloat16, device="{device}", requires_grad=True)
    flash_ck.flash_attn_func(q, q, q, mask_mod=lambda b, h, i, j: j <= i).sum().backward()
    print(round(q.grad.sum().item()))

def after_the_main_thread():
    threading.main_thread().join()
    work()

{start}
"""


@pytest.mark.parametrize("start", ["threading.Thread(target=after_the_main_thread).start()", "atexit.register(work)"])
def test_a_first_call_after_the_main_thread_has_returned(start):
    program = PROGRAM.format(device="cuda" if torch.cuda.is_available() else "cpu", start=start)
    environment = os.environ | {"FLASH_CK_CPU_BACKEND": "sim:gfx942"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.stdout == "128\n", result.stderr
