"""These example classes load the datasets of a run. Each has its YAML in conf/data. Edit or delete them freely."""
