"""The arithmetic of all Ethos-U NPUs. Nothing here knows a register."""
