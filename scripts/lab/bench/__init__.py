"""The benchmarks behind every figure in docs/."""
