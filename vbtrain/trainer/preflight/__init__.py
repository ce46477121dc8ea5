"""The checks that run before the first step. `checks.preflight` is the entry point."""
