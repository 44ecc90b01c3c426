"""Each subcommand of `scaffold` has a module here. `cli.py` lists them, and calls their `main(arguments)`."""
