"""The recognised graph against the model, in values and in gradients."""
