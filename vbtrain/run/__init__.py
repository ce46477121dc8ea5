"""Run one worker: build the objects that a config names, and train with them in the run folder."""
