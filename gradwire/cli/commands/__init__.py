"""One module a command. Its docstring is its help, and it has `add_arguments` and `run`."""
