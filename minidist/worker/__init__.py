"""Executes plans on one rank. A worker decides nothing, and between steps it keeps nothing but weights and KV."""
