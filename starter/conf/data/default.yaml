_target_: my_project.data.Data
samples: 1200   # the size of the training set
