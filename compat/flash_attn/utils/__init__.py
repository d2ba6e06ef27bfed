"""Of the utilities of flash_attn, the one that trainers import."""
