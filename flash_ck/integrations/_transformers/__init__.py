"""The parts of `attn_implementation="ck"`."""

# transformers takes any name with "flash" in it for a kernel on the Hub.
NAME = "ck"
