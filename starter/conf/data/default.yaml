_target_: my_project.data.Data
samples: 1200   # to train on
