"""Runs the replicas: routing, hand-over, and starting, watching and restarting workers. No tensors, no text."""
