"""What is behind `fit`: the step, the loop round it, and a run's folder."""
