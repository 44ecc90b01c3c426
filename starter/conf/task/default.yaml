_target_: my_project.task.Classify
