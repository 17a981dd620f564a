"""Forms with the very integers of a layer, which Vela is given where it estimates fewer cycles for them."""
