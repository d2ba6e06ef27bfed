"""The parts of `attn_implementation="ck"`."""

# transformers takes any name with "flash" in it for a kernel on the Hub.
NAME = "ck"
PAGED_NAME = f"paged|{NAME}"  # what transformers 5.17 switches a model to for continuous batching


def refusal(what: str) -> ValueError:
    return ValueError(f'attn_implementation="{NAME}" cannot honour {what}; use "eager"')
