"""In a swarm, peers find each other through a DHT and sum gradients over gloo or libp2p. There is no master."""
