"""Stage 3: groups of terms, recognised as the layers that they are."""
