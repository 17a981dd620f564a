"""Groups of terms, recognised as the layers that they are."""
