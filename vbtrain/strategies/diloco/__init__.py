"""DiLoCo (Douillard et al. 2023, 2025): local steps, and an outer step now and then."""
