"""How workers combine their work: one protocol, and three backends that speak it."""
