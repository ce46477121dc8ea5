"""The Trainer: the loop around the engine, its callbacks and the run folder."""
