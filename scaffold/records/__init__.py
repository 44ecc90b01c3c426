"""Write what a run records about itself: its status, its log, and the code that it ran. Start with `recorder.py`."""
