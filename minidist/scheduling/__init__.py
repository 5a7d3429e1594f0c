"""Decides what runs in each step, and in which blocks. Plain Python: no torch, no I/O, no clock."""
