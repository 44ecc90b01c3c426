_target_: scaffold.tasks.language_model.LanguageModel
alphabet: ???       # taken from the data
context: ???        # taken from the data
sample_length: 200  # characters generated at each evaluation
