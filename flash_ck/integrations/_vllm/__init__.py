"""An attention backend for vLLM 0.35, which `flash_ck_vllm` names to it. Only `backend` and `adapters` import vLLM."""
