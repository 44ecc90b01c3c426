_target_: my_project.model.Model
classes: ???   # taken from the data
width: 64      # the width of the hidden layers
