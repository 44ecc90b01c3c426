_target_: scaffold.tasks.classification.Classification
