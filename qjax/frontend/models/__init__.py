"""Stage 1: a model of any library, as one function of flat lists of arrays."""
