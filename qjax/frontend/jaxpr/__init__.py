"""Terms, and the reading of a jaxpr into them."""
