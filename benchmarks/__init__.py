"""Measurements. Run each as `python -m benchmarks.NAME` from the project's root, with nothing else running."""
