"""Pretrained networks, from Hugging Face or from a folder that is laid out as a model there."""
