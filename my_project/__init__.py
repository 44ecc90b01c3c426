"""Your own code goes here: models, datasets, tasks and writers. See docs/own-project.md."""
