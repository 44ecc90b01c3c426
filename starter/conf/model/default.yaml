_target_: my_project.model.Model
classes: ???   # taken from the data
width: 64      # of the hidden layers
