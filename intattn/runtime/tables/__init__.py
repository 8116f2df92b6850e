"""What the stored formats hold, as tables that C and the page are generated from."""
