"""JSON schemas: mended so that llguidance enforces them rightly, loosened where it cannot, and as a grammar's rule."""
