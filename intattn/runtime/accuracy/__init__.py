"""How far the integer engine is from float32. No result of the engine depends on this."""
