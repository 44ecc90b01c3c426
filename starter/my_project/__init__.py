"""The project's own code. Each file in conf/task, conf/model and conf/data names a class here."""
