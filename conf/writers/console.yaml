console:
  _target_: scaffold.writers.ConsoleWriter
  seconds: 10   # the least time between training lines, when not on a terminal
