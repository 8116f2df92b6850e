"""Fitted weights: codes chosen so that their errors cancel on text that the model samples itself."""
