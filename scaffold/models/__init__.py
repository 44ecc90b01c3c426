"""These example networks are plain PyTorch modules. Each has its YAML in conf/model. Edit or delete them freely."""
