"""One worker of a run: from a config to objects, the loop around the engine, and the run folder."""
