"""Unmodified transformers over compat, in a process of its own since transformers looks for each package only once."""

import sys
from unittest import mock

from transformers.utils import import_utils

import flash_ck.backends
from tests.clients import models

device = sys.argv[1]
if device == "cpu":  # transformers wants to see a GPU, the first time that it asks
    with mock.patch.object(import_utils, "is_torch_cuda_available", return_value=True):
        assert import_utils.is_flash_attn_2_available() and import_utils.is_flash_attn_3_available()

for version in (2, 3):
    for name in ("llama", "mistral", "gemma2", "gemma4"):
        with mock.patch.object(flash_ck.backends, "select", wraps=flash_ck.backends.select) as select:
            models.assert_as_good_as_eager(name, f"flash_attention_{version}", device)
        assert select.called
    assert ("flash_attn_interface" in sys.modules) == (version == 3)
