"""The Trainer, its callbacks and the run folder."""
