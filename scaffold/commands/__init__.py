"""The subcommands of `scaffold`, one in each file. `cli.py` lists them, and calls their `main(arguments)`."""
