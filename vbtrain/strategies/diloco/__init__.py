"""In DiLoCo (Douillard et al. 2023, 2025), replicas take local steps, and each round ends with an outer step."""
