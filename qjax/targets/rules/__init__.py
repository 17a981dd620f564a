"""What rules are written with, and how they are applied."""
