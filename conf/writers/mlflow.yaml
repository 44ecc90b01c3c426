mlflow:                 # needs the mlflow extra
  _target_: scaffold.writers.mlflow.MlflowWriter
  uri: ${oc.env:MLFLOW_TRACKING_URI,sqlite:///outputs/mlflow.db}  # a server or a local store
  experiment: scaffold  # the MLflow experiment that lists the run
