"""From a name, a folder or a file to a model that runs, or to a file."""
