"""Ethos-U files: compiling them with Vela, running them on the emulator, and repairing them."""
