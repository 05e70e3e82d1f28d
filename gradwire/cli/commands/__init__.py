"""One module a command: its help as the docstring, `add_arguments`, and `run` with any `Exit`."""
