"""What every benchmark shares: the race, the report, and the inputs that all contestants are given."""
