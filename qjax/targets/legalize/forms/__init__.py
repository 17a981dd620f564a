"""Forms of a transformer's functions that keep 16 bits of precision, from operators that every runtime agrees on."""
