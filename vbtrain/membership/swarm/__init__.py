"""A swarm with no master: a DHT finds the members, and they sum gradients over gloo or libp2p streams."""
