"""Learners: the JAX trainer for neural networks, and the random forest. They see no config."""
