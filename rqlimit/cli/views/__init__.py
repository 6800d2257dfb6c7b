"""How the read model looks in a terminal. Nothing here talks to Redis."""
