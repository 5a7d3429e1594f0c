"""Goodput: measure it with a load generator, and predict it by running the real scheduler on a virtual clock."""
