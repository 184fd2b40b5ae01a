"""The layers and variables of a model, in one format for both frameworks."""
