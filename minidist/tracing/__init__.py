"""Records what the engine does, step by step, and draws it."""
