_target_: scaffold.tasks.language_model.LanguageModel
alphabet: ???       # from the data
context: ???        # from the data
sample_length: 200  # characters generated at each evaluation
