"""How near an integer net is to its float model, and which layers cause the difference."""
