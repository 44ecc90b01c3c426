console:
  _target_: scaffold.writers.ConsoleWriter
  seconds: 10   # the minimum time between lines of training metrics, when not on a terminal
