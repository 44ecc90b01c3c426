"""These example tasks define what a step computes. Each has its YAML in conf/task. Edit or delete them freely."""
