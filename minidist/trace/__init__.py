"""The trace of a run: `recorder.py` watches the engine, and `page.html` draws what it saw."""
