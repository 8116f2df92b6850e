"""Other libraries, each behind the calls that a benchmark makes. A library is imported only when it is to run."""
