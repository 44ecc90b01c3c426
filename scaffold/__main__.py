"""Run the `scaffold` command as `python -m scaffold`."""

from scaffold.commands.cli import main

if __name__ == "__main__":
    main()
