"""Results as JSON data. The commands and the server write them from here, and `audit` writes them again to compare."""
