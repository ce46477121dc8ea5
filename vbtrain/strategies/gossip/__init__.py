"""In decentralised training, each worker updates its own replica and mixes it with its neighbours' replicas."""
