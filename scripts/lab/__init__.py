"""Real processes and networks for the tests, the chaos runs and the benchmarks."""
