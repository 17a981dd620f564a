"""Stage 4: terms, lowered to the nodes of a float graph."""
