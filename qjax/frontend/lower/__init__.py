"""Terms, lowered to the nodes of a float graph."""
